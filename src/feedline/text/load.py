"""From what a user passes as `tokenizer` to a back end."""

from typing import Any

from feedline.text.backends import ByteTokenizer, PretrainedTokenizer, Tokenizer
from feedline.text.definition import find_definition


def load_tokenizer(tokenizer: Any) -> Tokenizer:
    """Takes all that `tokenize` does."""
    if isinstance(tokenizer, str) and tokenizer == "bytes":
        return ByteTokenizer()
    return PretrainedTokenizer(find_definition(tokenizer))
