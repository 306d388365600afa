"""The back end for tiktoken's encodings and rank files."""

import base64
import hashlib
import json
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from feedline.errors import ArgumentError, NotFoundError, require
from feedline.text.backends import USUAL_EOS, LibraryTokenizer, Tokenizer, probe_of_added
from feedline.text.gigatoken_pool import GigatokenPool

_END = "<|endoftext|>"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_SIGNS = r" ?[^\s\p{L}\p{N}]+"
_R50K = rf"'(?:[sdmt]|ll|ve|re)| ?\p{{L}}++| ?\p{{N}}++|{_SIGNS}+|\s++$|\s+(?!\S)|\s"
_CL100K = (
    rf"'(?i:[sdmt]|ll|ve|re)|{_LEAD}+\p{{L}}++|\p{{N}}{{1,3}}+|{_SIGNS}+[\r\n]*+"
    r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s"
)
_O200K = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+{_CONTRACTION}?|{_LEAD}{_UPPER}+{_LOWER}*{_CONTRACTION}?"
    rf"|\p{{N}}{{1,3}}|{_SIGNS}[\r\n/]*|{_SPACES}"
)
SCHEMES = {
    _R50K: "gpt2",
    _CL100K: "gpt4",
    _O200K: "o200k",
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{_SIGNS}[\r\n]*|{_SPACES}": "olmo3",
    rf"{_CONTRACTION}|{_LEAD}\p{{L}}+|\p{{N}}|{_SIGNS}[\r\n]*|{_SPACES}": "qwen2",
}
"""The patterns that gigatoken has code for, with its names for them. Llama 3 has "olmo3" too."""


class _Published(NamedTuple):
    sha256: str
    """The first digits of the rank file's SHA-256."""
    pattern: str
    special: Mapping[str, int]


_INFILL = {f"<|fim_{part}|>": n for n, part in enumerate(("prefix", "middle", "suffix"), 100258)}
PUBLISHED = {
    "r50k_base": _Published("306cd27f03c1a714", _R50K, {_END: 50256}),
    "p50k_base": _Published("94b5ca7dff4d0076", _R50K, {_END: 50256}),
    "cl100k_base": _Published(
        "223921b76ee99bde", _CL100K, {_END: 100257, **_INFILL, "<|endofprompt|>": 100276}
    ),
    "o200k_base": _Published("446a9538cb6c348e", _O200K, {_END: 199999, "<|endofprompt|>": 200018}),
}
"""What OpenAI's rank files do not state. tiktoken gives it only together with a download."""


def _tiktoken() -> ModuleType:
    return require("tiktoken", extra="tiktoken", purpose="A tiktoken encoding")


class TiktokenTokenizer(LibraryTokenizer):
    library = "tiktoken"
    _UNPICKLED = (*LibraryTokenizer._UNPICKLED, "_encoding")

    def __init__(self, name: str, ranks: str, pattern: str, special: Mapping[str, int]) -> None:
        """`ranks` is the content of a rank file."""
        self.name, self._special = name, dict(special)
        self.source = json.dumps({"ranks": ranks, "pattern": pattern, "special": self._special})
        self.added = self.special = sorted(special, key=special.__getitem__)
        self.eos = next((special[token] for token in USUAL_EOS if token in special), None)
        self.eos_is_stated = self.eos is not None and self.eos == special.get(_END)
        self.pad = self.eos or 0
        self._start()
        self.fallback_reason = self._why_not_fast(pattern)

    def _why_not_fast(self, pattern: str) -> str:
        ranks = self._encoding._mergeable_ranks
        if pattern not in SCHEMES:
            return "does not know its pattern"
        if not all(_is_merged(token, ranks) for token in ranks):
            return "cannot give tokens that no merges lead to"  # tiktoken looks whole words up.
        return self._probe(probe_of_added(self.added))

    @classmethod
    def of_encoding(cls, encoding: Any) -> "TiktokenTokenizer":
        # These are the attributes that tiktoken's own guide extends an encoding by.
        ranks = sorted((rank, token) for token, rank in encoding._mergeable_ranks.items())
        lines = "".join(f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in ranks)
        return cls(encoding.name, lines, encoding._pat_str, encoding._special_tokens)

    @classmethod
    def of_name(cls, name: str) -> "TiktokenTokenizer":
        get_encoding = _tiktoken().get_encoding
        try:
            encoding = get_encoding(name)
        except OSError as error:
            raise NotFoundError(
                f"tokenize: tiktoken cannot download {name} ({type(error).__name__}). Check the "
                f"network, or pass the path of {name}.tiktoken."
            ) from error
        return cls.of_encoding(encoding)

    @classmethod
    def of_file(cls, path: Path) -> "TiktokenTokenizer":
        data = path.read_bytes()
        digest = hashlib.sha256(data).hexdigest()
        same = (each for each in PUBLISHED.values() if digest.startswith(each.sha256))
        if (known := next(same, PUBLISHED.get(path.stem))) is None:
            raise ArgumentError(
                f"tokenize: {path} holds tiktoken's ranks, but no pattern and no special tokens, "
                "and is none of OpenAI's files. Pass tiktoken.Encoding(name, pat_str=..., "
                "mergeable_ranks=tiktoken.load.load_tiktoken_bpe(path), special_tokens=...)."
            )
        try:
            return cls(str(path), data.decode(), known.pattern, known.special)
        except ValueError as error:
            raise ArgumentError(f"tokenize: {path} is no usable rank file: {error}") from error

    def token_id(self, token: str) -> int | None:
        with suppress(KeyError):
            return int(self._encoding.encode_single_token(token))
        return None

    @cached_property
    def vocabulary(self) -> Mapping[int, bytes]:
        ranks = self._encoding._mergeable_ranks
        return {rank: token for token, rank in ranks.items()} | {
            number: token.encode() for token, number in self._special.items()
        }

    def with_aliases(self, aliases: Mapping[str, str]) -> Tokenizer:
        given = json.loads(self.source)
        special = {aliases[token]: number for token, number in self._special.items()}
        return TiktokenTokenizer(self.name, given["ranks"], given["pattern"], special)

    @cached_property
    def _encoding(self) -> Any:
        given = json.loads(self.source)
        lines = map(str.split, filter(None, given["ranks"].splitlines()))
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        return _tiktoken().Encoding(
            self.name, pat_str=given["pattern"], mergeable_ranks=ranks, special_tokens=self._special
        )

    def _reference_ids(self, texts: list[str]) -> list[list[int]]:
        encode, added = self._encoding.encode, set(self.added)
        starts = {token[:1] for token in added}
        return [
            encode(text, allowed_special=added, disallowed_special=())
            if any(start in text for start in starts)
            else self._encoding.encode_ordinary(text)
            for text in texts
        ]

    def _pool(self) -> GigatokenPool:
        return GigatokenPool.shared(self.source, _gigatoken)


def _is_merged(token: bytes, ranks: Mapping[bytes, int]) -> bool:
    """Whether merges of lower rank turn the token's bytes into the two tokens that it joins."""
    own, parts = ranks[token], [token[at : at + 1] for at in range(len(token))]
    while len(parts) > 2:
        joined = [ranks.get(left + right, own) for left, right in pairwise(parts)]
        if (lowest := min(joined)) >= own:
            return False
        at = joined.index(lowest)
        parts[at : at + 2] = [parts[at] + parts[at + 1]]
    return len(parts) == 1 or all(ranks.get(part, own) < own for part in parts)


def _gigatoken(source: str) -> Any:
    import gigatoken

    given = json.loads(source)
    with tempfile.TemporaryDirectory() as folder:  # It reads ranks from a file only.
        (file := Path(folder, "ranks")).write_text(given["ranks"])
        return gigatoken.Tokenizer.from_tiktoken(file, SCHEMES[given["pattern"]], given["special"])
