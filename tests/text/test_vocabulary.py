import warnings

import pyarrow as pa
import pytest
from chats import tagged
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer, models

import feedline as fl
from feedline.text.load import load_tokenizer
from feedline.text.vocabulary import tokenizers_of

ROWS = fl.source(pa.table({"text": ["a"], "other": ["b"]}))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "wanted"),
    [
        ("bytes", "naïve tokenizing"),
        ("openai-community/gpt2", "naïve tokenizing"),
        ("google-bert/bert-base-uncased", " naive tokenizing"),
        ("google-t5/t5-small", " na<unk>ve tokenizing"),
    ],
)
def test_the_pieces_of_a_text_spell_it(name, wanted):
    tokenizer = load_tokenizer(name)
    ids = tokenizer.encode(pa.array(["naïve tokenizing"], pa.large_string())).ids
    assert b"".join(tokenizer.pieces([*ids, -1])).decode() == f"{wanted}<-1>"


def test_a_byte_that_stands_in_for_a_letter_is_that_byte():
    tokens = {"\u2581a": 0, "<0xC3>": 1, "<0xA9>": 2, "a": 3, "\u2581": 4}
    tokenizer = load_tokenizer(Tokenizer(models.BPE(tokens, [], byte_fallback=True)))
    assert b"".join(tokenizer.pieces([0, 1, 2])).decode() == " aé"


def test_tokenizers_are_followed_through_renames_packing_and_caches(tmp_path):
    both = ROWS.tokenize("bytes", into="x").tokenize(tagged(), column="other", into="y")

    def names(pipeline):
        return {name: [t.name for t in each] for name, each in tokenizers_of(pipeline._op).items()}

    renamed = both.rename({"x": "input_ids"})
    assert names(renamed) == {"input_ids": ["bytes"], "y": [type(tagged()).__name__]}
    assert names(renamed.select("input_ids").cache(tmp_path)) == {"input_ids": ["bytes"]}
    assert names(renamed.shuffle().pack(4)) == {"input_ids": ["bytes"], "labels": ["bytes"]}


@pytest.mark.parametrize(
    "use", [lambda mix: fl.Loader(mix.pack(4), 1), lambda mix: fl.Loader(mix, 1)]
)
def test_sources_with_different_vocabularies_draw_one_warning(use):
    with warnings.catch_warnings(record=True, action="always") as seen:
        use(fl.concat([ROWS.tokenize(tagged()), ROWS.tokenize(tagged("<more>"))]))
        assert not seen
        use(fl.concat([ROWS.tokenize(tagged()), ROWS.tokenize("bytes")]))
    assert ["different vocabularies" in str(each.message) for each in seen] == [True]


@pytest.mark.slow
def test_an_eos_that_is_a_guess_or_missing_draws_a_warning_and_is_explained():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    smol = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    with pytest.warns(fl.FeedlineWarning, match=r"<\|endoftext\|> \(0\) is a guess"):
        assert "is <|endoftext|> (0), a guess." in ROWS.tokenize(smol).explain()
    assert "is <|im_end|> (2)." in ROWS.tokenize(smol, eos="<|im_end|>").explain()
    bare = Tokenizer(models.BPE({"a": 0}, []))
    with pytest.warns(fl.FeedlineWarning, match="nothing is added"):
        assert "EOS of Tokenizer is none." in ROWS.tokenize(bare).explain()
    assert next(ROWS.tokenize(bare, eos=False).rows())["input_ids"] == [0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_a_special_token_as_plain_text_is_spelled_out(name):
    text = "a </s> <|endoftext|>"
    rows = fl.source([{"text": text}]).tokenize(name, split_special_tokens=True)
    *body, last = next(rows.rows())["input_ids"]
    assert last == load_tokenizer(name).eos
    assert last not in body
