import json
from functools import cache
from itertools import groupby

import pyarrow as pa
import pytest
import torch
import transformers
from contract import check_contract

import feedline as fl
from feedline.data.inference import of_objects

pytestmark = pytest.mark.slow

GPT2, T5 = "openai-community/gpt2", "google-t5/t5-small"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def chat(*contents, system=None):
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]
    return ([{"role": "system", "content": system}] if system else []) + turns


CHATS = [
    chat("Hi", "Hello there!"),
    chat("Yes", "Yes", "Yes", "Yes", system="Yes"),
    chat("2 + 2?", "\n\n 4  ", "Sure?", "", "Très sûr ?", "Oui 👍 123"),
    chat("Say it", "\ufdd0 assistant\n", "A question that gets no answer"),
]
TURNS = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' }}BODY{{ '\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}"
)
MARKED = (
    "{% for m in messages %}{{ m.role + ': ' }}{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content + eos_token }}{% endgeneration %}{% else %}{{ m.content }}{% endif %}"
    "{{ '\n\n' }}{% endfor %}"
)
WITH_TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}" + TURNS.replace(
    "BODY",
    "{% if 'tool_calls' in m %}{{ m.tool_calls | tojson }}<|endoftext|>"
    "{% else %}{{ m.content }}<|im_end|>{% endif %}",
)


@cache
def pretrained(name):
    return transformers.AutoTokenizer.from_pretrained(name)


def tokenized(chats, tokenizer=SMOL, **options):
    rows = fl.source([{"messages": each} for each in chats])
    return rows.tokenize(tokenizer, column="messages", **options)


def replies(messages, template=None):
    """The stretches of text that are learnt, after a check of the ids against Transformers'."""
    tokenizer = pretrained(SMOL)
    (row,) = tokenized([messages], tokenizer, loss_on="assistant", chat_template=template).rows()
    wanted = tokenizer.apply_chat_template(messages, chat_template=template, return_dict=False)
    assert row["input_ids"] == wanted
    assert all(label in (token, -100) for token, label in zip(wanted, row["labels"], strict=True))
    runs = groupby(row["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(run)) for learnt, run in runs if learnt]


def test_a_chat_gets_the_ids_of_apply_chat_template():
    wanted = pretrained(SMOL).apply_chat_template(CHATS, return_dict=False)
    assert list(tokenized(CHATS, pretrained(SMOL)).rows()) == [{"input_ids": x} for x in wanted]


def test_a_hub_name_stands_for_its_tokenizer_json_and_its_template():
    # AutoTokenizer rebuilds this tokenizer without its rule for digits. This class keeps the file.
    as_saved = transformers.PreTrainedTokenizerFast.from_pretrained(SMOL)
    wanted = as_saved.apply_chat_template(CHATS, return_dict=False)
    assert list(tokenized(CHATS, SMOL).rows()) == [{"input_ids": x} for x in wanted]


@pytest.mark.parametrize("name", [GPT2, T5, SMOL])
def test_labels_follow_generation_markers_as_transformers_mask_does(name):
    chats = CHATS[:3]
    wanted = pretrained(name).apply_chat_template(
        chats, chat_template=MARKED, return_dict=True, return_assistant_tokens_mask=True
    )
    rows = list(
        tokenized(chats, pretrained(name), loss_on="assistant", chat_template=MARKED).rows()
    )
    assert [row["input_ids"] for row in rows] == wanted["input_ids"]
    assert [[int(x != -100) for x in row["labels"]] for row in rows] == wanted["assistant_masks"]


def test_without_markers_replies_are_learnt_with_the_token_that_ends_them():
    assert replies(CHATS[0]) == ["Hello there!<|im_end|>"]
    assert replies(CHATS[1]) == ["Yes<|im_end|>"] * 2
    assert replies(CHATS[3]) == ["\ufdd0 assistant\n<|im_end|>"]


def test_a_token_that_straddles_the_start_of_a_reply_is_learnt():
    assert replies(CHATS[2]) == ["\n\n\n 4  <|im_end|>", "<|im_end|>", "Oui 👍 123<|im_end|>"]


def test_replies_are_found_when_the_template_trims_them():
    template = TURNS.replace("BODY", "{{ m.content | trim }}<|im_end|>")
    assert replies(chat("a", " b\n", " b", "c "), template) == ["b<|im_end|>", "c<|im_end|>"]


def test_replies_are_found_when_the_template_drops_old_reasoning():
    body = (
        "{% if m.role == 'assistant' and loop.last %}<think>{{ m.reasoning_content }}</think>"
        "{% endif %}{{ m.content }}<|im_end|>"
    )
    messages = chat("a", "b", "c", "d")
    messages[1]["reasoning_content"], messages[3]["thinking"] = "old", "new"
    wanted = ["b<|im_end|>", "<think>new</think>d<|im_end|>"]
    assert replies(messages, TURNS.replace("BODY", body)) == wanted


def test_replies_are_found_when_the_template_moves_the_system_prompt():
    template = (
        "{% for m in messages[1:] %}{% if m.role == 'user' %}[INST]"
        "{% if loop.revindex <= 2 %}{{ messages[0].content }}{% endif %}{{ m.content }}[/INST]"
        "{% else %}{{ ' ' + m.content | trim + eos_token }}{% endif %}{% endfor %}"
    )
    for first in ("one", "one "):
        messages = chat("a", first, "b", "two", system="Be brief")
        assert replies(messages, template) == [" one<|im_end|>", " two<|im_end|>"]


CALL = [
    {"role": "user", "content": "Is 1 < 2?"},
    {"role": "assistant", "tool_calls": [{"name": "compare"}]},
    {"role": "tool", "content": "true"},
    {"role": "assistant", "content": "Yes"},
]


@pytest.mark.parametrize("strict", [False, True])
def test_calls_of_tools_are_learnt_and_their_results_are_not(strict):
    check = (
        "{% for m in messages if m.role == 'tool' and 'tool_calls' not in messages[1] %}"
        "{{ raise_exception('No call') }}{% endfor %}"
    )
    wanted = ['[{"name": "compare"}]<|endoftext|>', "Yes<|im_end|>"]
    assert replies(CALL, check * strict + WITH_TOOLS) == wanted


@pytest.mark.parametrize("stored", [list, json.dumps])
def test_messages_from_arrow_and_a_column_of_tools_render_as_in_transformers(stored):
    tools = [{"name": "compare", "description": "Is a < b?"}]
    table = pa.table({"messages": of_objects([CALL]), "schemas": of_objects([stored(tools)])})
    options = {"column": "messages", "chat_template": WITH_TOOLS, "tools": "schemas"}
    wanted = pretrained(SMOL).apply_chat_template(
        CALL, tools, chat_template=WITH_TOOLS, return_dict=True
    )
    assert list(fl.source(table).tokenize(SMOL, **options).rows()) == [
        {"input_ids": wanted["input_ids"]}
    ]


def test_a_template_saved_beside_the_tokenizer_is_found(tmp_path):
    pretrained(SMOL).save_pretrained(tmp_path)
    assert (tmp_path / "chat_template.jinja").exists()
    assert list(tokenized(CHATS, tmp_path).rows()) == list(
        tokenized(CHATS, pretrained(SMOL)).rows()
    )


def test_a_template_gets_variables_and_a_date_that_never_changes():
    template = "{{ mood }} {{ strftime_now('%F') }}"
    options = {"chat_template": template, "template_variables": {"mood": "calm"}}
    (row,) = tokenized(CHATS[:1], "bytes", **options).rows()
    assert bytes(row["input_ids"]) == b"calm 2025-01-01"


BARE = "{% for m in messages %}{{ m.content }}{% endfor %}"


def test_max_length_cuts_labels_too_and_chats_left_without_a_reply_are_counted():
    options = {"chat_template": BARE, "loss_on": "assistant", "max_length": 3}
    loader = fl.Loader(tokenized([chat("a", "bcd"), chat("abc", "d")], "bytes", **options), 2)
    (batch,) = loader
    assert batch["labels"].tolist() == [[-100, 98, 99], [-100] * 3]
    assert (loader.stats().total("truncated"), loader.stats().total("without a reply")) == (2, 1)


def test_chats_keep_the_contract_and_may_share_a_column_with_text():
    cells = [chat("a" * n, "b") if n % 3 else "c" * n for n in range(11)]
    rows = [{"input_ids": [97] * n + [98] if n % 3 else [99] * n + [256]} for n in range(11)]
    check_contract(tokenized(cells, "bytes", chat_template=BARE).shuffle(), rows, resumes=3)
    labelled = tokenized(CHATS * 3, "bytes", chat_template=BARE, loss_on="assistant")
    check_contract(labelled.shuffle().pack(80, mode="whole"), resumes=3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss_on": "assistant"}, "has no chat template"),
        ({"loss_on": "user", "chat_template": BARE}, "loss_on must be one of"),
        ({"loss_on": "assistant", "into": "labels"}, "loss_on writes that column"),
        ({"chat_template": "chatml"}, "text of a Jinja template"),
        ({"chat_template": "{% for %}"}, "template is faulty"),
        ({"template_variables": ["a"]}, "must be a dict"),
    ],
)
def test_bad_arguments_are_refused_when_the_pipeline_is_built(options, message):
    with pytest.raises(fl.ArgumentError, match=message):
        tokenized(CHATS, "bytes", **options)


@pytest.mark.parametrize(
    ("cell", "options", "message"),
    [
        (CHATS[0], {}, "has no chat template"),
        ([], {"chat_template": BARE}, "must hold text or chat messages"),
        ("a", {"chat_template": BARE, "loss_on": "assistant"}, "must hold chat messages"),
        ([{"from": "human"}], {"chat_template": BARE}, 'a dict with a "role"'),
        (CHATS[0], {"chat_template": "{{ raise_exception('Take turns') }}"}, "Take turns"),
        (CHATS[0], {"chat_template": "{{ messages.pop() }}"}, "unsafe"),
        (CHATS[0], {"chat_template": "{{ 1 }}", "loss_on": "assistant"}, "cannot be found"),
    ],
)
def test_a_bad_chat_gives_an_error_with_the_cause(cell, options, message):
    with pytest.raises(fl.DataError, match=message):
        list(tokenized([cell], "bytes", **options).rows())


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_a_packed_batch_gives_the_losses_of_its_documents_one_by_one(family, attention):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family, vocab_size=257, intermediate_size=16, initializer_range=0.5, **sizes
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)

    @torch.no_grad()
    def losses(batch):
        labels = batch.pop("labels")[:, 1:]
        logits = model.eval()(**batch, use_cache=False).logits[:, :-1].transpose(1, 2)
        each = torch.nn.functional.cross_entropy(logits, labels, reduction="none")
        return each[labels != -100]

    chats = tokenized(CHATS * 2, "bytes", chat_template=BARE, loss_on="assistant")
    alone = torch.cat([losses(batch) for batch in fl.Loader(chats, 1, format="torch")])
    (packed,) = fl.Loader(chats.pack(100, mode="whole"), 8, format="torch")
    assert len(packed["input_ids"]) < len(CHATS)
    torch.testing.assert_close(losses(packed).sort().values, alone.sort().values, atol=1e-4, rtol=0)
