"""The back ends that turn text into token ids.

`tokenizers` is the reference. gigatoken is much faster, and runs only for a tokenizer that it
loads and for which it gives the reference's ids on a probe of hard strings. Even then, a text goes
to the reference if it holds a character that the two treat differently.
"""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.errors import ArgumentError
from feedline.order.indices import Indices
from feedline.text.agreement import PROBE, Characters, probe_of_added
from feedline.text.vocabulary import Definition

_USUAL_EOS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")
_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")
_WORTH_A_BATCH = 256 << 10
"""gigatoken's batch call imports awkward, which is slow, so the small first blocks do without."""


class Tokens(NamedTuple):
    """The ids of several documents, end to end."""

    ids: NDArray[np.int32]
    lengths: Indices

    @classmethod
    def of(cls, documents: Sequence[Sequence[int]]) -> "Tokens":
        lengths = np.array([len(each) for each in documents], np.int64)
        return cls(np.fromiter(chain.from_iterable(documents), np.int32, lengths.sum()), lengths)

    def edges(self) -> Indices:
        """Where each document starts, and last where they end."""
        return np.append(0, np.cumsum(self.lengths))

    def documents(self) -> list[NDArray[np.int32]]:
        return [self.ids[start:stop] for start, stop in pairwise(self.edges().tolist())]


class Encoder(ABC):
    """Encodes without special tokens. `prefix` and `suffix` are those the tokenizer would add."""

    name: str
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    eos: int | None = None
    pad: int = 0
    added: Sequence[str] = ()
    """The texts that are always one token, such as the special tokens."""

    @abstractmethod
    def encode(self, texts: pa.LargeStringArray) -> Tokens: ...

    @abstractmethod
    def backend(self) -> str: ...

    @abstractmethod
    def widths(self, ids: NDArray[np.int32]) -> Indices:
        """How much text each token stands for, in a unit of the encoder's own."""

    def token_id(self, token: str) -> int | None:
        return None


def _bytes_of(texts: pa.LargeStringArray) -> tuple[NDArray[np.uint8], Indices]:
    """The UTF-8 of all texts, and their offsets in it."""
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


class Bytes(Encoder):
    """The ids 0 to 255 are UTF-8 bytes, and 256 ends a document and pads."""

    name = "bytes"
    eos = pad = 256

    def encode(self, texts: pa.LargeStringArray) -> Tokens:
        data, edges = _bytes_of(texts)
        return Tokens(data.astype(np.int32), np.diff(edges))

    def backend(self) -> str:
        return "built in"

    def widths(self, ids: NDArray[np.int32]) -> Indices:
        return np.ones(len(ids), np.int64)


class Pretrained(Encoder):
    def __init__(self, definition: Definition) -> None:
        self.name, self._json = definition.name, definition.json
        self._start()
        try:
            bare, wrapped = (self._reference_ids(["a"], special=each)[0] for each in (False, True))
        except Exception as error:
            raise ArgumentError(f"tokenize: {self.name} is no usable tokenizer: {error}") from error
        at = next(i for i in range(len(wrapped) + 1) if wrapped[i : i + len(bare)] == bare)
        self.prefix, self.suffix = wrapped[:at], wrapped[at + len(bare) :]
        loaded = self._reference()
        added = getattr(loaded, "added_tokens", None)  # From tokenizers 1.0 on.
        added = loaded.get_added_tokens_decoder() if added is None else added
        self.added = [added[number].content for number in sorted(added)]
        usual = next((token for token in _USUAL_EOS if token in self.added), None)
        eos, pad = (
            self.token_id(token) if isinstance(token, str) else token
            for token in (usual if definition.eos is None else definition.eos, definition.pad)
        )
        self.eos, self.pad = eos, (eos or 0) if pad is None else pad
        self._refusal = self._probe([*PROBE, *probe_of_added(self.added)])

    def _start(self) -> None:
        self._loaded: Any = None
        self._loading = threading.Lock()
        self._idle: list[Any] = []
        self._characters = Characters(self._agree)

    def __getstate__(self) -> dict[str, Any]:
        local = ("_loaded", "_loading", "_idle", "_characters", "_widths")
        return {name: value for name, value in self.__dict__.items() if name not in local}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()

    def backend(self) -> str:
        return f"tokenizers, because gigatoken {self._refusal}" if self._refusal else "gigatoken"

    def token_id(self, token: str) -> int | None:
        found: int | None = self._reference().token_to_id(token)
        return found

    def widths(self, ids: NDArray[np.int32]) -> Indices:
        return self._widths[ids]

    def encode(self, texts: pa.LargeStringArray) -> Tokens:
        if self._refusal:
            return Tokens.of(self._reference_ids(texts.to_pylist()))
        disputed = self._characters.disputed(*_bytes_of(texts))
        tokens = self._encode_fast(texts)
        if not disputed:
            return tokens
        documents = tokens.documents()
        settled = self._reference_ids(texts.take(disputed).to_pylist())
        for row, ids in zip(disputed, settled, strict=True):
            documents[row] = np.array(ids, np.int32)
        return Tokens(np.concatenate(documents), np.array(list(map(len, documents)), np.int64))

    @cached_property
    def _widths(self) -> Indices:
        vocabulary = self._reference().get_vocab()
        widths = np.zeros(max(vocabulary.values()) + 1, np.int64)
        # A token such as <0x0A> stands for one byte, whatever the length of its name.
        widths[list(vocabulary.values())] = [
            1 if _BYTE_TOKEN.fullmatch(token) else len(token) for token in vocabulary
        ]
        return widths

    def _reference(self) -> Any:
        with self._loading:
            if self._loaded is None:
                import tokenizers

                loaded: Any = tokenizers.Tokenizer.from_str(self._json)
                if hasattr(loaded, "compile"):  # From tokenizers 1.0 on.
                    loaded.truncation = loaded.padding = None
                    loaded = loaded.compile()
                else:
                    loaded.no_truncation()
                    loaded.no_padding()
                self._loaded = loaded
        return self._loaded

    def _reference_ids(self, texts: list[str], *, special: bool = False) -> list[list[int]]:
        reference = self._reference()
        encode = getattr(reference, "encode_batch_fast", reference.encode_batch)
        return [each.ids for each in encode(texts, add_special_tokens=special)]

    def _probe(self, texts: list[str]) -> str:
        """Why gigatoken cannot be used, or nothing."""
        try:
            return "" if all(self._agree(texts)) else "gives other ids"
        except Exception:
            return "does not load it"

    def _agree(self, texts: list[str]) -> list[bool]:
        fast = self._encode_fast(pa.array(texts, pa.large_string())).documents()
        return [a.tolist() == b for a, b in zip(fast, self._reference_ids(texts), strict=True)]

    def _encode_fast(self, texts: pa.LargeStringArray) -> Tokens:
        import gigatoken

        try:  # Threads that share an instance do not scale, so each borrows one.
            fast = self._idle.pop()
        except IndexError:
            fast = gigatoken.Tokenizer.from_json(self._json)
        data, edges = _bytes_of(texts)
        if len(data) < _WORTH_A_BATCH:
            each = [fast.encode(text) for text in texts.to_pylist()]
            ids = np.concatenate([np.empty(0, np.uint32), *each])
            lengths = np.array(list(map(len, each)), np.int64)
        else:
            layout = fast.encode_batch(_awkward_strings(data, edges), parallel=False).layout
            ids, lengths = layout.content.data, np.diff(layout.offsets.data)
        self._idle.append(fast)
        return Tokens(ids.view(np.int32), lengths)


def _awkward_strings(data: NDArray[np.uint8], edges: Indices) -> Any:
    import awkward as ak

    letters = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
    layout = ak.contents.ListOffsetArray(
        ak.index.Index64(edges), letters, parameters={"__array__": "string"}
    )
    return ak.Array(layout)
