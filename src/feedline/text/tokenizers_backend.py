"""The back end for a `tokenizer.json` of Hugging Face, and the text that its tokens stand for."""

import json
import re
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np

from feedline.errors import ArgumentError
from feedline.order.indices import Indices
from feedline.text.backends import USUAL_EOS, LibraryTokenizer, Tokenizer, probe_of_added
from feedline.text.gigatoken_pool import GigatokenPool

_CL100K_SPACES = r"[\\r\\n]*|\\s*[\\r\\n]|\\s+(?!\\S)"
_LLAMA3_SPACES = r"[\\r\\n]*|\\s*[\\r\\n]+|\\s+(?!\\S)"
"""These are two spellings, in JSON, of one rule for white space. gigatoken takes the first for the
rule of tiktoken, which never splits the white space that ends a text, so it is given the second."""
_POSSESSIVE = r"\\p{N}{1,3}+"
"""This means up to three digits to gigatoken and tiktoken, but any number of them to
`tokenizers`."""

_BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
LETTER_OF_BYTE = {
    **{byte: chr(byte) for byte in _PRINTABLE},
    **{byte: chr(256 + place) for place, byte in enumerate(_OTHERS)},
}
"""How byte-level BPE spells each byte in its vocabulary."""
_BYTE_OF_LETTER = {letter: bytes([byte]) for byte, letter in LETTER_OF_BYTE.items()}


class TokenizerDefinition(NamedTuple):
    """A `tokenizer.json`, and what the files beside it say of special tokens and chat templates."""

    name: str
    json: str
    """The content of `tokenizer.json`."""
    eos: str | int | None = None
    pad: str | int | None = None
    special: Mapping[str, Any] = MappingProxyType({})
    """The special tokens as a chat template knows them, such as `bos_token`."""
    templates: Mapping[str, str] = MappingProxyType({})
    """Chat templates by name. The usual one is "default"."""
    bos: str | int | None = None


class HuggingFaceTokenizer(LibraryTokenizer):
    """A tokenizer whose reference is the library `tokenizers`."""

    library = "tokenizers"
    _UNPICKLED = (*LibraryTokenizer._UNPICKLED, "_loaded", "_loading")

    def __init__(self, definition: TokenizerDefinition) -> None:
        self.name, self.source = definition.name, definition.json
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
        self.special = [added[number].content for number in sorted(added) if added[number].special]
        usual = next((token for token in USUAL_EOS if token in self.added), None)
        self.eos_is_stated = definition.eos is not None
        self.bos, eos, pad = (
            self.token_id(token) if isinstance(token, str) else token
            for token in (
                definition.bos,
                definition.eos if self.eos_is_stated else usual,
                definition.pad,
            )
        )
        self.eos, self.pad = eos, (eos or 0) if pad is None else pad
        self.misread = any(pattern in self.source for pattern in (_CL100K_SPACES, _POSSESSIVE))
        self.fallback_reason = self._probe(probe_of_added(self.added))
        if _POSSESSIVE in self.source:
            self.fallback_reason = self.fallback_reason or "reads its pattern in another way"

    def _start(self) -> None:
        self._loaded: Any = None
        self._loading = threading.Lock()
        super()._start()

    def _pool(self) -> GigatokenPool:
        return GigatokenPool.shared(self.source.replace(_CL100K_SPACES, _LLAMA3_SPACES))

    def token_id(self, token: str) -> int | None:
        found: int | None = self._reference().token_to_id(token)
        return found

    @cached_property
    def vocabulary(self) -> Mapping[int, bytes]:
        return _pieces_of(json.loads(self.source))

    def with_aliases(self, aliases: Mapping[str, str]) -> Tokenizer:
        definition = json.loads(self.source) | {"post_processor": None}
        model = definition["model"]
        for token in definition["added_tokens"]:
            token["content"] = aliases.get(token["content"], token["content"])
        if isinstance(vocabulary := model["vocab"], list):
            model["vocab"] = [[aliases.get(token, token), score] for token, score in vocabulary]
        else:
            model["vocab"] = {aliases.get(token, token): n for token, n in vocabulary.items()}
        if unknown := aliases.get(model.get("unk_token")):
            model["unk_token"] = unknown
        if "merges" in model:
            pairs = (each.split(" ") if isinstance(each, str) else each for each in model["merges"])
            model["merges"] = [p for p in pairs if aliases.keys().isdisjoint([*p, "".join(p)])]
        return HuggingFaceTokenizer(TokenizerDefinition(self.name, json.dumps(definition)))

    @cached_property
    def _widths(self) -> Indices:
        vocabulary = self._reference().get_vocab()
        widths = np.zeros(max(vocabulary.values()) + 1, np.int64)
        # A token such as <0x0A> stands for one byte, whatever the length of its name.
        widths[list(vocabulary.values())] = [
            1 if _BYTE_TOKEN.fullmatch(token) else len(token) for token in vocabulary
        ]
        for token in self.added:
            widths[vocabulary[token]] = 1 if _BYTE_TOKEN.fullmatch(token) else len(token.encode())
        return widths

    def _reference(self) -> Any:
        with self._loading:
            if self._loaded is None:
                import tokenizers

                loaded: Any = tokenizers.Tokenizer.from_str(self.source)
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


def _pieces_of(definition: Mapping[str, Any]) -> dict[int, bytes]:
    """The text of each id. A word's first token starts with a space, even first in a text."""
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram lists its tokens in order, with their scores.
        vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
    text_of = _spelling(definition)
    return {
        **{number: text_of(token) for token, number in vocabulary.items()},
        **{each["id"]: each["content"].encode() for each in definition.get("added_tokens") or ()},
    }


def _spelling(definition: Mapping[str, Any]) -> Callable[[str], bytes]:
    """Return the function from a token's name in the vocabulary to the text that it stands for."""
    model = definition["model"]
    steps = {
        step["type"]: step
        for part in ("pre_tokenizer", "decoder")
        for step in _flattened(definition.get(part))
    }
    inner, last = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
    space = steps.get("Metaspace", {}).get("replacement", "\u2581")

    def text_of(token: str) -> bytes:
        before = after = b""
        if inner:
            before, token = b"" if token.startswith(inner) else b" ", token.removeprefix(inner)
        elif last:
            after, token = b" " if token.endswith(last) else b"", token.removesuffix(last)
        elif model.get("type") == "WordLevel" and "Metaspace" not in steps:
            before = b" "
        if "ByteLevel" in steps:
            text = b"".join(_BYTE_OF_LETTER.get(letter) or letter.encode() for letter in token)
        elif _BYTE_TOKEN.fullmatch(token):
            text = bytes.fromhex(token[3:5])
        else:
            text = token.replace(space, " ").encode()
        return before + text + after

    return text_of


def _flattened(step: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if step:
        yield step
        for each in step.get("pretokenizers") or step.get("decoders") or ():
            yield from _flattened(each)
