"""What all tokenizers have in common, and when gigatoken may stand in for one.

A tokenizer's own library is the reference. gigatoken is much faster, and runs only for a tokenizer
that it loads and for which it gives the reference's ids on a probe of hard strings. Even then, a
text goes to the reference if it holds a character that the two treat differently.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import chain, pairwise
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from feedline.order.indices import Indices
from feedline.text.gigatoken_pool import GigatokenPool

USUAL_EOS = ("<|end_of_text|>", "<|endoftext|>", "</s>", "<eos>")
_WORTH_A_BATCH = 256 << 10
"""Below this many bytes, texts go to gigatoken one by one. Its call for a batch imports awkward,
which would delay the first batch."""
_PROBE = (
    "",
    " ",
    "Hello, world! It's 3.14159 o'clock; they'LL say I'M right, 1234567 times.",
    "  two leading,   three inner and two trailing  ",
    "tabs\tand\r\nline\n\n\nbreaks \n \x0b\x0c\x1c\x85\u2028\u2029 end\n",
    "def f(x):\n        return {'k': x ** -1}  # ====>>> /* */ \\n",
    "caf\xe9 cafe\u0301 \u212b \ufb01 \u2460 \uff21\uff42 \u0130\u0131 \xdf \u1e9e \u01c5 x\xb2",
    "\u4f60\u597d\uff0c\u4e16\u754c\u3002\u3053\u3093\u306b \ud55c\uae00 \u1112\u1161\u11ab",
    "\u0645\u0631\u062d\u0628\u0627 \u0661\u0662\u0663 \u05e9\u05c1\u05dc \u041f\u0440\u0438 \xbd",
    "\u0928\u092e\u0938\u094d\u0924\u0947 \u0e2a\u0e27\u0e31\u0e2a\u0e14\u0e35 \u03a3\u03bf\u03c2",
    "\U0001f468\u200d\U0001f469\u200d\U0001f467 \U0001f1e9\U0001f1ea \u2764\ufe0f \U0001d518",
    "\x00\x01\x04\x7f \xa0\xad\u180e\u2003\u200b\u202e\u3000\ufeff\ufffd\ue000 \u2581\u0120",
    "\U00020000\U0010ffff",
    "a" * 300 + " " + "9" * 40 + " " * 70 + "!" * 70,
)
"""A tokenizer for which the back ends differ on any of these runs on the reference alone."""


_UNTRIED, _AGREED, _DISPUTED = range(3)
_STRETCH_BYTES = 512


class Tokens(NamedTuple):
    """The ids of several documents, end to end."""

    ids: NDArray[np.int32]
    lengths: Indices

    @classmethod
    def of(cls, documents: Sequence[Sequence[int]]) -> "Tokens":
        lengths = np.array([len(each) for each in documents], np.int64)
        return cls(np.fromiter(chain.from_iterable(documents), np.int32, lengths.sum()), lengths)

    def edges(self) -> Indices:
        """The offset at which each document starts, and then the one at which the last ends."""
        return np.append(0, np.cumsum(self.lengths))

    def documents(self) -> list[NDArray[np.int32]]:
        return [self.ids[start:stop] for start, stop in pairwise(self.edges().tolist())]


class Tokenizer(ABC):
    """A tokenizer that adds no special tokens itself. `prefix` and `suffix` are the usual ones."""

    name: str
    source: str = ""
    """The text that defines the tokenizer, which a cache's fingerprint hashes."""
    prefix: Sequence[int] = ()
    suffix: Sequence[int] = ()
    bos: int | None = None
    eos: int | None = None
    eos_is_stated = True
    """If False, `eos` is a guess from the names of the tokens."""
    pad: int = 0
    added: Sequence[str] = ()
    """The texts that are always one token, such as the special tokens."""
    special: Sequence[str] = ()
    finds_special = True
    """Whether the name of a special token in a text becomes that token."""
    fallback_reason = ""
    """Why gigatoken is not used, in words that follow its name. Empty if it is used."""
    misread = False
    """Whether release 0.1.0 gave wrong ids for this tokenizer, so that its caches are wrong too."""

    @abstractmethod
    def encode(self, texts: pa.LargeStringArray) -> Tokens: ...

    @abstractmethod
    def backend(self) -> str:
        """Name the library that does the work, for `explain`."""

    @abstractmethod
    def widths(self, ids: NDArray[np.int32]) -> Indices:
        """How much text each token stands for, in a unit of the tokenizer's own."""

    @property
    @abstractmethod
    def vocabulary(self) -> Mapping[int, bytes]:
        """The text of each id."""

    def token_id(self, token: str) -> int | None:
        return None

    def with_aliases(self, aliases: Mapping[str, str]) -> "Tokenizer":
        """Return a tokenizer whose special tokens have these names, so that their own are text."""
        return self

    def pieces(self, ids: Iterable[int]) -> list[bytes]:
        """Each token's own text, which may be part of a character. An unknown id gives `<id>`."""
        known = self.vocabulary
        return [known.get(each, b"<%d>" % each) for each in map(int, ids)]

    def same_vocabulary(self, other: "Tokenizer") -> bool:
        """Whether the ids that both tokenizers have mean the same.

        A chat model's tokenizer often adds or renames special tokens of its base model's, so those
        do not count.
        """
        if self.source == other.source:
            return True
        ours, theirs = self.vocabulary, other.vocabulary
        added = {token.encode() for token in (*self.added, *other.added)}
        differing = (n for n in ours.keys() & theirs.keys() if ours[n] != theirs[n])
        return all(ours[n] in added and theirs[n] in added for n in differing)


def _bytes_of(texts: pa.LargeStringArray) -> tuple[NDArray[np.uint8], Indices]:
    """Return the UTF-8 of all texts, and their offsets in it, without copying the text."""
    _, offsets, data = texts.buffers()
    edges = np.frombuffer(offsets, np.int64)[texts.offset : texts.offset + len(texts) + 1]
    return np.frombuffer(data or b"", np.uint8)[edges[0] : edges[-1]], edges - edges[0]


class ByteTokenizer(Tokenizer):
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

    @property
    def vocabulary(self) -> Mapping[int, bytes]:
        return {**{byte: bytes([byte]) for byte in range(256)}, 256: b"<eos>"}


class LibraryTokenizer(Tokenizer):
    """A library's tokenizer, for which gigatoken stands in wherever it gives the same ids."""

    library: str
    _UNPICKLED: tuple[str, ...] = ("_fast", "_characters", "_widths", "vocabulary")
    """The attributes that are not pickled, since each process makes them for itself."""

    @abstractmethod
    def _reference_ids(self, texts: list[str]) -> list[list[int]]: ...

    @abstractmethod
    def _pool(self) -> GigatokenPool: ...

    def _start(self) -> None:
        self._fast = self._pool()
        self._characters = _CharacterProbe(self._agree)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name not in self._UNPICKLED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start()

    def backend(self) -> str:
        reason = self.fallback_reason
        return f"{self.library}, because gigatoken {reason}" if reason else "gigatoken"

    def widths(self, ids: NDArray[np.int32]) -> Indices:
        return self._widths[ids]

    @cached_property
    def _widths(self) -> Indices:
        widths = np.zeros(max(self.vocabulary) + 1, np.int64)
        widths[list(self.vocabulary)] = list(map(len, self.vocabulary.values()))
        return widths

    def encode(self, texts: pa.LargeStringArray) -> Tokens:
        if self.fallback_reason:
            return Tokens.of(self._reference_ids(texts.to_pylist()))
        tokens = self._encode_fast(texts)
        if not (disputed := self._disputed(texts, tokens)):
            return tokens
        documents = tokens.documents()
        settled = self._reference_ids(texts.take(disputed).to_pylist())
        for row, ids in zip(disputed, settled, strict=True):
            documents[row] = np.array(ids, np.int32)
        return Tokens(np.concatenate(documents), np.array(list(map(len, documents)), np.int64))

    def _disputed(self, texts: pa.LargeStringArray, fast: Tokens) -> list[int]:
        """List the texts for which gigatoken's ids cannot be trusted."""
        return self._characters.disputed(*_bytes_of(texts))

    def _probe(self, texts: Iterable[str]) -> str:
        """Try gigatoken on hard strings and on `texts`, and return a `fallback_reason`."""
        try:
            return "" if all(self._agree([*_PROBE, *texts])) else "gives other ids"
        except Exception:
            return "does not load it"

    def _agree(self, texts: list[str]) -> list[bool]:
        fast = self._encode_fast(pa.array(texts, pa.large_string())).documents()
        return [a.tolist() == b for a, b in zip(fast, self._reference_ids(texts), strict=True)]

    def _encode_fast(self, texts: pa.LargeStringArray) -> Tokens:
        data, edges = _bytes_of(texts)
        with self._fast.borrow(len(data)) as fast:
            if len(data) < _WORTH_A_BATCH:
                each = [fast.encode(text) for text in texts.to_pylist()]
                ids = np.concatenate([np.empty(0, np.uint32), *each])
                lengths = np.array(list(map(len, each)), np.int64)
            else:
                layout = fast.encode_batch(_awkward_strings(data, edges), parallel=False).layout
                ids, lengths = layout.content.data, np.diff(layout.offsets.data)
        return Tokens(ids.view(np.int32), lengths)


def _awkward_strings(data: NDArray[np.uint8], edges: Indices) -> Any:
    import awkward as ak

    letters = ak.contents.NumpyArray(data, parameters={"__array__": "char"})
    layout = ak.contents.ListOffsetArray(
        ak.index.Index64(edges), letters, parameters={"__array__": "string"}
    )
    return ak.Array(layout)


def probe_of_added(tokens: Sequence[str]) -> list[str]:
    """Make texts that have each added token alone, doubled and cut short."""
    return [f"a {token} b{token}{token}\n{token[:-1]}" for token in tokens[:256]]


class _CharacterProbe:
    """Remembers the characters on which the back ends agree. Each is tried when it is first met.

    The back ends are built with different releases of Unicode. So a recent letter can be a letter
    to one and unassigned to the other, and then they split the words around it differently.
    """

    def __init__(self, agree: Callable[[list[str]], list[bool]]) -> None:
        self._agree = agree
        self._verdicts = np.zeros(0x110000, np.uint8)

    def disputed(self, utf8: NDArray[np.uint8], edges: Indices) -> list[int]:
        """List the texts in `utf8` that hold a character on which the back ends differ."""
        points = np.frombuffer(_beyond_ascii(utf8).decode().encode("utf-32-le"), np.uint32)
        if len(new := np.unique(points[self._verdicts[points] == _UNTRIED])):
            agreed = self._agree([_in_context(chr(point)) for point in new.tolist()])
            self._verdicts[new] = np.where(agreed, _AGREED, _DISPUTED)
        if not (found := self._verdicts[points] == _DISPUTED).any():
            return []
        places = np.flatnonzero(utf8 >= 0xC0)[found]
        texts: list[int] = np.unique(np.searchsorted(edges, places, "right") - 1).tolist()
        return texts


def _beyond_ascii(utf8: NDArray[np.uint8]) -> bytes:
    """Keep only the bytes that are not ASCII. Most stretches have none, and are dropped whole."""
    whole = len(utf8) // _STRETCH_BYTES * _STRETCH_BYTES
    highest = np.maximum.reduceat(utf8[:whole], np.arange(0, whole, _STRETCH_BYTES))
    some = np.append(utf8[:whole].reshape(-1, _STRETCH_BYTES)[highest >= 0x80], utf8[whole:])
    return some[some >= 0x80].tobytes()


def _in_context(character: str) -> str:
    """Make a text whose ids show whether the character is a letter, a digit, a space or a mark."""
    return f"a{character}'s {character}123{character} e\u0301{character}\u0323{character}!\n"
