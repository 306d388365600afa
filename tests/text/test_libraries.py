"""Tokenizers of tiktoken and sentencepiece, and the patterns that gigatoken has code for."""

import base64
import io
import json
import pickle
import random
from itertools import product
from pathlib import Path

import pyarrow as pa
import pytest
import sentencepiece
import tiktoken
from huggingface_hub import hf_hub_download
from tiktoken_ext import openai_public
from tokenizers import Regex, Tokenizer, models, pre_tokenizers

import feedline as fl
from feedline.text import tiktoken_backend
from feedline.text.tokenizers_backend import LETTER_OF_BYTE

LETTERS = [" ", "\n", "\r", "\t", "a", "B", "1", "!", "'", "s", "/"]
PROSE = Path(json.__file__).read_text("utf-8").splitlines(keepends=True)
CHATML = "{% for m in messages %}{{ bos_token + m.content + eos_token }}{% endfor %}"
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
)


def hard_texts(*special):
    """Every short text of a few letters, and some longer ones."""
    letters, draw = [*LETTERS, *special], random.Random(0).choices
    short = ("".join(each) for length in range(4) for each in product(letters, repeat=length))
    longer = ("".join(draw([*letters, "é", "中", "\u2581", "11"], k=30)) for _ in range(300))
    return [*short, *longer, *PROSE]


def tokenized(texts, tokenizer, **options):
    return fl.source(pa.table({"text": texts})).tokenize(tokenizer, **options)


def ids(pipeline):
    return [row["input_ids"] for row in pickle.loads(pickle.dumps(pipeline)).rows()]


def pairs_of_letters():
    """With a token for every pair, each split of a text shows in its ids."""
    pairs = list(product(LETTERS, repeat=2))
    random.Random(1).shuffle(pairs)
    return pairs


@pytest.mark.parametrize(
    ("pattern", "back_end"),
    [
        (WORDS + r"|\s*[\r\n]|\s+(?!\S)|\s+", "gigatoken"),
        (WORDS + r"|\s*[\r\n]+|\s+(?!\S)|\s+", "gigatoken"),
        (tiktoken_backend.PUBLISHED["o200k_base"].pattern, "gigatoken"),
        (tiktoken_backend.PUBLISHED["cl100k_base"].pattern + "+", "tokenizers"),
    ],
    ids=["cl100k", "Llama 3", "o200k", "possessive"],
)
def test_a_split_pattern_gives_the_ids_of_tokenizers(pattern, back_end):
    merges = [tuple(LETTER_OF_BYTE[ord(letter)] for letter in pair) for pair in pairs_of_letters()]
    tokens = [*LETTER_OF_BYTE.values(), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({token: n for n, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    tokenizer.add_special_tokens(["<e>"])
    texts = hard_texts("<e>")
    pipeline = tokenized(texts, tokenizer, eos=False)
    assert f"back end: {back_end}" in pipeline.explain()
    assert ids(pipeline) == [each.ids for each in tokenizer.encode_batch(texts)]


def encoding(pattern, *more):
    tokens = [bytes([n]) for n in range(256)] + ["".join(p).encode() for p in pairs_of_letters()]
    ranks = {token: rank for rank, token in enumerate([*tokens, *more])}
    special = {"<|endoftext|>": 500}
    return tiktoken.Encoding(
        "pairs", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special
    )


@pytest.mark.parametrize(
    ("pattern", "more", "back_end"),
    [
        *((pattern, [], "gigatoken") for pattern in tiktoken_backend.SCHEMES),
        (r"\w+|\W", [], "tiktoken"),
        (tiktoken_backend.PUBLISHED["r50k_base"].pattern, [b"import"], "tiktoken"),
    ],
    ids=[*tiktoken_backend.SCHEMES.values(), "another pattern", "a token without merges"],
)
def test_an_encoding_gives_the_ids_of_tiktoken(pattern, more, back_end):
    given, texts = encoding(pattern, *more), hard_texts("<|endoftext|>")
    pipeline = tokenized(texts, given)
    assert f"back end: {back_end}" in pipeline.explain()
    assert ids(pipeline) == [[*given.encode(t, allowed_special="all"), 500] for t in texts]
    plain = tokenized(texts, given, split_special_tokens=True, eos=False)
    assert ids(plain) == list(map(given.encode_ordinary, texts))


@pytest.mark.parametrize("name", tiktoken_backend.PUBLISHED)
def test_openais_files_get_the_pattern_and_special_tokens_that_tiktoken_has(monkeypatch, name):
    monkeypatch.setattr(openai_public, "load_tiktoken_bpe", lambda _, expected_hash: expected_hash)
    theirs, ours = getattr(openai_public, name)(), tiktoken_backend.PUBLISHED[name]
    assert (ours.pattern, ours.special) == (theirs["pat_str"], theirs["special_tokens"])
    assert theirs["mergeable_ranks"].startswith(ours.sha256)


@pytest.mark.slow
def test_a_rank_file_of_openai_is_known_by_its_content(tmp_path):
    reference = Tokenizer.from_file(hf_hub_download("openai-community/gpt2", "tokenizer.json"))
    byte_of = {letter: byte for byte, letter in LETTER_OF_BYTE.items()}
    tokens = (bytes(map(byte_of.get, reference.id_to_token(n))) for n in range(50256))
    lines = [b"%s %d\n" % (base64.b64encode(token), n) for n, token in enumerate(tokens)]
    (file := tmp_path / "tokenizer.model").write_bytes(b"".join(lines))
    pipeline = tokenized(PROSE, file)
    assert "back end: gigatoken" in pipeline.explain()
    assert ids(pipeline) == [[*each.ids, 50256] for each in reference.encode_batch(PROSE)]

    file.write_bytes(b"".join(lines[:300]))
    with pytest.raises(fl.ArgumentError, match=r"no pattern.*Pass tiktoken\.Encoding"):
        tokenized(PROSE, file)


def trained(**options):
    llama = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False}
    options = {"model_type": "bpe", "byte_fallback": True, **llama, **options}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(PROSE),
        model_writer=(model := io.BytesIO()),
        vocab_size=600,
        num_threads=1,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


@pytest.mark.parametrize(
    ("options", "back_end"),
    [
        ({}, "gigatoken"),
        ({"add_dummy_prefix": False}, "gigatoken"),
        ({"allow_whitespace_only_pieces": True, "split_digits": True}, "gigatoken"),
        ({"user_defined_symbols": ["aB"]}, "sentencepiece"),
        ({"remove_extra_whitespaces": True}, "sentencepiece"),
        ({"normalization_rule_name": "nmt_nfkc"}, "sentencepiece"),
        ({"model_type": "unigram"}, "sentencepiece"),
    ],
)
def test_a_model_gives_the_ids_of_sentencepiece(tmp_path, options, back_end):
    (file := tmp_path / "tokenizer.model").write_bytes(trained(**options))
    processor, texts = sentencepiece.SentencePieceProcessor(str(file)), hard_texts("<s>", "<unk>")
    pipeline = tokenized(texts, file)
    assert f"back end: {back_end}" in pipeline.explain()
    assert ids(pipeline) == processor.encode(texts, add_eos=True)
    assert ids(tokenized(PROSE, processor, bos=True, eos=False)) == processor.encode(
        PROSE, add_bos=True
    )


def test_a_published_model_and_the_options_of_its_processor_are_followed():
    file = hf_hub_download("google-t5/t5-small", "spiece.model")
    assert ids(tokenized(PROSE, file)) == sentencepiece.SentencePieceProcessor(file).encode(
        PROSE, add_eos=True
    )
    processor = sentencepiece.SentencePieceProcessor(model_proto=trained(), add_bos=True)
    assert ids(tokenized(PROSE, processor, eos=False)) == processor.encode(PROSE)


def test_a_template_writes_control_tokens_of_sentencepiece_and_the_data_does_not():
    processor = sentencepiece.SentencePieceProcessor(model_proto=trained())
    chat = [{"role": "user", "content": "the </s>"}, {"role": "assistant", "content": "é json"}]
    (row,) = tokenized([chat], processor, chat_template=CHATML, loss_on="assistant").rows()
    question, reply = processor.encode(["the </s>", "é json"], add_bos=True, add_eos=True)
    assert row == {
        "input_ids": question + reply,
        "labels": [-100] * (len(question) + 1) + reply[1:],
    }


def test_a_damaged_model_is_refused(tmp_path):
    (file := tmp_path / "a.model").write_bytes(trained()[:100])
    with pytest.raises(fl.ArgumentError, match="no usable sentencepiece model"):
        tokenized(PROSE, file)
