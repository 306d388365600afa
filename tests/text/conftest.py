from functools import lru_cache

import pytest

from feedline.text import load
from feedline.text.tokenizers_backend import HuggingFaceTokenizer


@lru_cache(maxsize=8)
def _built(definition):
    return HuggingFaceTokenizer(definition)


@pytest.fixture(autouse=True)
def each_tokenizer_is_built_once(monkeypatch):
    """A real one takes a quarter of a second to build and probe, and never changes afterwards."""

    def build(definition):
        return _built(definition._replace(special=None, templates=None))

    monkeypatch.setattr(load, "HuggingFaceTokenizer", build)
