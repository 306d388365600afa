"""The back ends that turn text into token ids.

`tokenizers` is the reference. gigatoken is much faster, and runs only for a tokenizer that it
loads and for which it gives the reference's ids on a probe of hard strings.
"""

import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.core.errors import ArgumentError
from feedline.core.order import Indices
from feedline.steps.text.vocabulary import Definition

_USUAL_EOS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")
_WORTH_A_BATCH = 256 << 10
"""gigatoken's batch call imports awkward, which is slow, so the small first blocks do without."""

PROBE = (
    "",
    " ",
    "Hello, world! It's 3.14159 o'clock; they'LL say I'M right, 1234567 times.",
    "  two leading,   three inner and two trailing  ",
    "tabs\tand\r\nline\n\n\nbreaks \n \x0b\x0c\x1c\x85\u2028\u2029 end\n",
    "def f(x):\n        return {'k': x ** -1}  # ====>>> /* */ \\n",
    "caf\xe9 cafe\u0301 \u212b \ufb01 \u2460 \uff21\uff42 \u0130\u0131 \xdf \u1e9e \u01c5 x\xb2 \xbd",
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002\u3053\u3093\u306b\u3061\u306f \ud55c\uae00 \u1112\u1161\u11ab",
    "\u0645\u0631\u062d\u0628\u0627 \u0661\u0662\u0663 \u05e9\u05c1\u05dc\u05d5\u05dd \u041f\u0440\u0438",
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35 \u03a3\u03bf\u03c2",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1e9\U0001f1ea \u2764\ufe0f \U0001d518\U00020000",
    "\x00\x01\x04\x7f \xa0\xad\u180e\u2003\u200b\u202e\u3000\ufeff\ufffd\ue000\U0010ffff \u2581\u0120",
    "a" * 300 + " " + "9" * 40 + " " * 70 + "!" * 70,
)


class Tokens(NamedTuple):
    """The ids of several documents, end to end."""

    ids: NDArray[np.int32]
    lengths: Indices


class Encoder(ABC):
    """Encodes without special tokens. `prefix` and `suffix` are those the tokenizer would add."""

    name: str
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    eos: int | None = None
    pad: int = 0

    @abstractmethod
    def encode(self, texts: pa.LargeStringArray) -> Tokens: ...

    @abstractmethod
    def backend(self) -> str: ...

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
        added = self._reference().get_added_tokens_decoder().values()
        added_texts = [token.content for token in added]
        usual = next((token for token in _USUAL_EOS if token in added_texts), None)
        eos, pad = (
            self.token_id(token) if isinstance(token, str) else token
            for token in (usual if definition.eos is None else definition.eos, definition.pad)
        )
        self.eos, self.pad = eos, (eos or 0) if pad is None else pad
        self._refusal = self._probe([f"a {t} b{t}{t}\n{t[:-1]}" for t in added_texts[:256]])

    def _start(self) -> None:
        self._loaded: Any = None
        self._loading = threading.Lock()
        self._idle: list[Any] = []

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | dict.fromkeys(["_loaded", "_loading", "_idle"])

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()

    def backend(self) -> str:
        return f"tokenizers, because gigatoken {self._refusal}" if self._refusal else "gigatoken"

    def token_id(self, token: str) -> int | None:
        found: int | None = self._reference().token_to_id(token)
        return found

    def encode(self, texts: pa.LargeStringArray) -> Tokens:
        if not self._refusal:
            return self._encode_fast(texts)
        ids = self._reference_ids(texts.to_pylist())
        lengths = np.array([len(each) for each in ids], np.int64)
        return Tokens(np.fromiter(chain.from_iterable(ids), np.int32, lengths.sum()), lengths)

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

    def _probe(self, more: list[str]) -> str:
        """Why gigatoken cannot be used, or nothing."""
        texts = [*PROBE, *more]
        try:
            ids, lengths = self._encode_fast(pa.array(texts, pa.large_string()))
        except Exception:
            return "does not load it"
        fast = [each.tolist() for each in np.split(ids, np.cumsum(lengths)[:-1])]
        return "" if fast == self._reference_ids(texts) else "gives other ids"

    def _encode_fast(self, texts: pa.LargeStringArray) -> Tokens:
        import gigatoken

        try:  # Threads that share an instance do not scale, so each borrows one.
            fast = self._idle.pop()
        except IndexError:
            fast = gigatoken.Tokenizer.from_json(self._json)
        data, edges = _bytes_of(texts)
        if len(data) < _WORTH_A_BATCH:
            each = [fast.encode(text) for text in texts.to_pylist()]
            ids, lengths = np.concatenate(each), np.array(list(map(len, each)))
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
