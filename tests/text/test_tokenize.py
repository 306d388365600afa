import json
import pickle
import shutil
from functools import cache

import pyarrow as pa
import pytest
from contract import check_contract
from huggingface_hub import hf_hub_download
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer

import feedline as fl
from feedline.text import backends
from feedline.text.load import load_tokenizer

GPT2, BERT = "openai-community/gpt2", "google-bert/bert-base-uncased"
T5, SMOL = "google-t5/t5-small", "HuggingFaceTB/SmolLM2-135M-Instruct"
ADDED_EOS = {GPT2: [50256], BERT: [], T5: [], SMOL: [2]}
RECENT_LETTERS = "\u088f\ua7ce\U00010940\U000323b0"
"""Unicode 17 made these letters."""

every_tokenizer = pytest.mark.parametrize("name", ADDED_EOS)


@cache
def reference(name):
    tokenizer = Tokenizer.from_file(hf_hub_download(name, "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer


@cache
def encoder(name):
    return load_tokenizer(name)


def expected(name, texts, special=True):
    return [each.ids for each in reference(name).encode_batch(texts, add_special_tokens=special)]


def of_texts(texts):
    return fl.source([{"text": text} for text in texts])


def ids(texts, tokenizer, **options):
    return [row["input_ids"] for row in of_texts(texts).tokenize(tokenizer, **options).rows()]


def encoded(name, texts):
    # A slice, as blocks are: its offsets do not start at zero.
    tokens = encoder(name).encode(pa.array(["é", *texts], pa.large_string())[1:])
    return [each.tolist() for each in tokens.documents()]


@pytest.fixture(params=["row by row", "as a batch"])
def fast_path(request, monkeypatch):
    monkeypatch.setattr(backends, "_WORTH_A_BATCH", 0 if "batch" in request.param else 1 << 60)


@pytest.mark.slow
@every_tokenizer
def test_real_text_gets_the_reference_ids(samples, name):
    lines = fl.read(samples / "text")
    texts = [row["text"] for row in lines.rows()]
    wanted = [each + ADDED_EOS[name] for each in expected(name, texts)]
    assert [row["input_ids"] for row in lines.tokenize(name).rows()] == wanted


@pytest.fixture(scope="module")
def articles(samples):
    texts = (samples / "text/wikitext2-valid.txt").read_text("utf-8").split(" = \n")
    return texts, expected(GPT2, texts)


@pytest.mark.slow
def test_both_fast_paths_give_the_reference_ids_on_real_text(articles, fast_path):
    texts, wanted = articles
    assert encoded(GPT2, texts) == wanted


awkward_pieces = st.sampled_from(
    [" ", "  ", "\n", "\r\n", "'s", "'LL", "12", "<|endoftext|>", "</s>", "[SEP]", *RECENT_LETTERS]
)
generated = st.lists(st.lists(st.text(max_size=8) | awkward_pieces).map("".join), min_size=1)


@pytest.mark.slow
@every_tokenizer
@settings(max_examples=40)
@given(texts=generated)
def test_generated_unicode_gets_the_reference_ids(name, fast_path, texts):
    assert encoded(name, texts) == expected(name, texts, special=False)


def test_letters_that_one_back_end_does_not_know_get_the_reference_ids(fast_path):
    texts = [text for letter in RECENT_LETTERS for text in ("", "café", f"{letter}'s {letter}'ll")]
    assert encoded(GPT2, texts) == expected(GPT2, texts)


def test_characters_from_all_of_unicode_get_the_reference_ids():
    points = [point for point in range(0, 0x34000, 23) if not 0xD800 <= point < 0xE000]
    texts = [f"x{chr(point)}'re {chr(point)}42" for point in points]
    assert encoded(GPT2, texts) == expected(GPT2, texts)


@pytest.mark.parametrize(
    ("name", "back_end"),
    [(GPT2, "gigatoken"), (BERT, "tokenizers, because gigatoken does not"), ("bytes", "built in")],
)
def test_explain_names_the_back_end(name, back_end):
    assert f"back end: {back_end}" in of_texts(["a"]).tokenize(name).explain()


@pytest.mark.slow
def test_a_folder_a_file_and_an_object_give_what_the_hub_name_gives(tmp_path):
    for file in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        shutil.copy(hf_hub_download(T5, file), tmp_path)
    file, texts = tmp_path / "tokenizer.json", ["Hello, world", ""]
    for form in (T5, tmp_path, str(file), Tokenizer.from_file(str(file)), reference(T5)):
        assert ids(texts, form) == expected(T5, texts)


@pytest.mark.slow
def test_truncation_and_padding_saved_with_a_tokenizer_are_not_applied(tmp_path):
    with open(hf_hub_download(BERT, "tokenizer.json"), "rb") as file:
        definition = json.load(file)
    definition["truncation"] = {"max_length": 4, "strategy": "LongestFirst", "stride": 0}
    definition["truncation"]["direction"] = "Right"
    definition["padding"] = {"strategy": {"Fixed": 9}, "direction": "Right", "pad_id": 0}
    definition["padding"] |= {"pad_type_id": 0, "pad_token": "[PAD]", "pad_to_multiple_of": None}
    (tmp_path / "tokenizer.json").write_text(json.dumps(definition))
    assert ids(["a b c d e"], tmp_path) == expected(BERT, ["a b c d e"])


@pytest.mark.parametrize(
    ("name", "eos", "wanted"),
    [
        ("bytes", None, [97, 256]),
        ("bytes", False, [97]),
        ("bytes", 0, [97, 0]),
        (T5, True, [3, 9, 1]),
        (T5, False, [3, 9, 1]),
        (BERT, None, [101, 1037, 102]),
        (BERT, "[MASK]", [101, 1037, 102, 103]),
    ],
)
def test_eos_is_added_once_and_the_tokenizers_own_tokens_stay(name, eos, wanted):
    assert ids(["a"], name, eos=eos) == [wanted]


def test_bos_is_the_one_that_the_models_settings_name():
    assert ids(["a"], GPT2, bos=True, eos=False) == [[50256, 64]]


def test_max_length_cuts_the_text_keeps_the_special_tokens_and_is_counted():
    loader = fl.Loader(of_texts(["a b c d e", "a b", ""]).tokenize(BERT, max_length=4), 3)
    (batch,) = loader
    assert batch["input_ids"].tolist() == [[101, 1037, 1038, 102]] * 2 + [[101, 102, 0, 0]]
    assert loader.stats().total("truncated") == 1


def test_the_ids_take_the_place_of_the_text():
    rows = fl.source([{"a": 1, "body": "x", "z": 2, "ids": "old"}])
    (row,) = rows.tokenize("bytes", column="body", into="ids").rows()
    assert list(row.items()) == [("a", 1), ("ids", [120, 256]), ("z", 2)]


def test_a_pickled_pipeline_gives_the_same_ids():
    pipeline = pickle.loads(pickle.dumps(of_texts(["naïve text"]).tokenize(GPT2, eos=False)))
    assert [row["input_ids"] for row in pipeline.rows()] == expected(GPT2, ["naïve text"])


@pytest.mark.slow
def test_tokenize_keeps_the_contract():
    texts = [f"naïve {n} " * (n % 4) for n in range(23)]
    rows = [{"input_ids": each} for each in expected(BERT, texts)]
    check_contract(of_texts(texts).shuffle().tokenize(BERT), rows, processes=True, resumes=3)


@pytest.mark.parametrize(
    ("tokenizer", "options", "error", "message"),
    [
        ("./nowhere", {}, fl.NotFoundError, "does not exist"),
        ("", {}, fl.ArgumentError, "empty string"),
        (42, {}, fl.ArgumentError, "must be a Hub name"),
        (BERT, {"eos": True}, fl.ArgumentError, "has no such token"),
        ("bytes", {"eos": "<end>"}, fl.ArgumentError, "has no such token"),
        ("bytes", {"eos": -1}, fl.ArgumentError, "eos must be an integer"),
        (BERT, {"max_length": 2}, fl.ArgumentError, "max_length must be an integer of at least 3"),
        ("bytes", {"column": "txt"}, fl.ArgumentError, "Did you mean 'text'"),
        ("bytes", {"into": 3}, fl.ArgumentError, "must be a string"),
    ],
)
def test_bad_arguments_are_refused_when_the_pipeline_is_built(tokenizer, options, error, message):
    with pytest.raises(error, match=message):
        fl.source(pa.table({"text": ["a"]})).tokenize(tokenizer, **options)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"vocab.txt": "a"}, "has no tokenizer.json"),
        ({"tokenizer.json": "{}"}, "is no usable tokenizer"),
        ({"tokenizer.json": "{}", "tokenizer_config.json": "{"}, "is not a JSON object"),
    ],
)
def test_a_folder_without_a_sound_tokenizer_is_refused(tmp_path, files, message):
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    with pytest.raises(fl.FeedlineError, match=message):
        of_texts(["a"]).tokenize(tmp_path)


@pytest.mark.parametrize("cell", ["null", "7", '["a"]'])
def test_a_cell_that_is_not_text_is_named_after_the_rows_before_it(tmp_path, cell):
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n{{"text": {cell}}}\n')
    rows = fl.read(tmp_path).tokenize("bytes").rows()
    assert next(rows) == {"input_ids": [97, 256]}
    with pytest.raises(fl.DataError, match=r"a\.jsonl, line 2.*must hold text"):
        next(rows)


def test_half_a_surrogate_pair_is_an_error_and_never_reaches_a_back_end():
    with pytest.raises(fl.DataError, match="half of a surrogate pair"):
        ids(["a\ud800"], "bytes")
