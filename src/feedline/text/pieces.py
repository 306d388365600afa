"""The text that each token of a `tokenizer.json` stands for."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

BYTE_TOKEN = re.compile("<0x[0-9A-F]{2}>")

_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
LETTER_OF_BYTE = {
    **{byte: chr(byte) for byte in _PRINTABLE},
    **{byte: chr(256 + place) for place, byte in enumerate(_OTHERS)},
}
"""How byte-level BPE spells each byte in its vocabulary."""
_BYTE_OF_LETTER = {letter: bytes([byte]) for byte, letter in LETTER_OF_BYTE.items()}


def pieces_of(definition: Mapping[str, Any]) -> dict[int, bytes]:
    """By id. A word's first token starts with a space, even at the start of a text."""
    vocabulary = definition["model"]["vocab"]
    if isinstance(vocabulary, list):  # Unigram lists its tokens in order, with their scores.
        vocabulary = {token: number for number, (token, _) in enumerate(vocabulary)}
    text_of = _spelling(definition)
    return {
        **{number: text_of(token) for token, number in vocabulary.items()},
        **{each["id"]: each["content"].encode() for each in definition.get("added_tokens") or ()},
    }


def _spelling(definition: Mapping[str, Any]) -> Callable[[str], bytes]:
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
        elif BYTE_TOKEN.fullmatch(token):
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
