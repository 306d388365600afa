"""From what a user passes as `tokenizer` to a back end."""

import os
import re
from pathlib import Path
from typing import Any

from feedline.text.backends import ByteTokenizer, PretrainedTokenizer, Tokenizer
from feedline.text.definition import TokenizerDefinition, find_definition
from feedline.text.sentencepiece_backend import SentencePieceTokenizer
from feedline.text.tiktoken_backend import PUBLISHED, TiktokenTokenizer

_FIRST_RANK = re.compile(rb"[A-Za-z0-9+/]+=* \d+\r?\n")
_FIRST_PIECE = re.compile(rb"\n.\n", re.DOTALL)
"""How a sentencepiece model starts: with the tags of its first piece, and of that piece's text."""


def load_tokenizer(tokenizer: Any) -> Tokenizer:
    """Takes all that `tokenize` does."""
    return load_with_definition(tokenizer, chat=False)[0]


def load_with_definition(tokenizer: Any, *, chat: bool) -> tuple[Tokenizer, TokenizerDefinition]:
    """`chat` says that a template may be needed, and so is worth a request to the Hub."""
    if (loaded := _without_json(tokenizer)) is None:
        definition = find_definition(tokenizer, chat=chat)
        return PretrainedTokenizer(definition), definition
    roles = {"bos_token": loaded.bos, "eos_token": loaded.eos} if loaded.special else {}
    special = {role: loaded.pieces([n])[0].decode() for role, n in roles.items() if n is not None}
    return loaded, TokenizerDefinition(loaded.name, "", special=special)


def _without_json(tokenizer: Any) -> Tokenizer | None:
    libraries = {each.__module__.partition(".")[0] for each in type(tokenizer).__mro__}
    if "tiktoken" in libraries:
        return TiktokenTokenizer.of_encoding(tokenizer)
    if "sentencepiece" in libraries:
        loaded = SentencePieceTokenizer("sentencepiece", tokenizer.serialized_model_proto())
        own = tokenizer.encode("", out_type=int)  # It may have been made with add_bos or add_eos.
        loaded.prefix = [number for number in own if number == loaded.bos]
        loaded.suffix = [number for number in own if number == loaded.eos]
        return loaded
    if not isinstance(tokenizer, str | os.PathLike):
        return None
    if tokenizer == "bytes":
        return ByteTokenizer()
    path = Path(tokenizer).expanduser()
    if not path.is_file():
        by_name = tokenizer in (*PUBLISHED, "o200k_harmony") and not path.exists()
        return TiktokenTokenizer.of_name(str(tokenizer)) if by_name else None
    with path.open("rb") as file:  # Either library's file may be named tokenizer.model.
        start = file.read(1024)
    if _FIRST_RANK.match(start):
        return TiktokenTokenizer.of_file(path)
    if _FIRST_PIECE.match(start) and not start.lstrip().startswith(b"{"):
        return SentencePieceTokenizer(str(path), path.read_bytes())
    return None
