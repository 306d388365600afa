"""The ways in which data sets store chats, completions and pairs."""

import json
import pickle

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.json
import pyarrow.parquet as pq
import pytest
from chats import TURNS, assistant, call, result, shown, tagged, texts, tool, user
from contract import check_contract

import feedline as fl
from feedline.cache import format1
from feedline.data.inference import of_objects

CHAT = {"column": "messages", "chat_template": TURNS, "loss_on": "assistant"}
PAIR = ("chosen", "rejected")
SYSTEM = {"role": "system", "content": "s"}
TWO_TURNS = [user("a"), assistant("b"), user("c"), assistant("d")]
CALLS = [
    [user("q"), assistant(None, call("f", city="Oslo"))],
    [user("q"), assistant(None, call("g", where={"x": 1}))],
]
CALLED = [
    '<s>user:q</s><s>assistant:«<call>f{"city": "Oslo"}</call></s>»',
    '<s>user:q</s><s>assistant:«<call>g{"where": {"x": 1}}</call></s>»',
]


def of_chats(*chats, **options):
    return texts([{"messages": chat} for chat in chats], **CHAT | options)


def pairs(rows, **options):
    made = fl.source(rows).tokenize(tagged(), column=PAIR, **options).rows(workers=0)
    return [[shown(row[f"{side}_ids"], row[f"{side}_labels"]) for side in PAIR] for row in made]


def in_parquet(rows, folder):
    table = pa.Table.from_struct_array(of_objects(rows))  # Older pyarrow would sort the keys.
    pq.write_table(table, folder / "a.parquet")
    return fl.read(folder / "a.parquet")


@pytest.mark.parametrize("mapped", [False, True])
def test_calls_and_tools_from_parquet_lack_the_keys_of_other_rows(tmp_path, mapped):
    tools = [[tool("f", "city")], [tool("g", "content")]]
    rows = [{"messages": chat, "tools": each} for chat, each in zip(CALLS, tools, strict=True)]
    stored = in_parquet(rows, tmp_path)
    made = texts(stored.map(dict) if mapped else stored, tools="tools", **CHAT)
    assert made == [json.dumps(each) + text for each, text in zip(tools, CALLED, strict=True)]


def test_completions_from_parquet_lack_the_keys_of_other_rows(tmp_path):
    rows = in_parquet([{"prompt": chat[:1], "text": chat[1:]} for chat in CALLS], tmp_path)
    assert texts(rows, prompt="prompt", chat_template=TURNS) == CALLED


def test_a_null_that_was_written_stays(tmp_path):
    tools = [{"name": "f", "parameters": {"properties": {"city": {"default": None}}}}]
    row = {"messages": [user("q"), assistant("", call("f", city=None))], "tools": tools}
    (tmp_path / "a.jsonl").write_text(json.dumps(row))
    (text,) = texts(fl.read(tmp_path), tools="tools", **CHAT)
    assert text.startswith(json.dumps(tools))
    assert 'f{"city": null}' in text


@pytest.mark.parametrize(
    "feature",
    [
        lambda: datasets.Json(),
        lambda: datasets.List(datasets.Json()),
        lambda: datasets.List(
            {
                "role": datasets.Value("string"),
                "content": datasets.Json(),
                "tool_calls": datasets.List(datasets.Json()),
            }
        ),
    ],
    ids=["the chat", "each message", "some keys"],
)
def test_chats_that_datasets_stored_as_json_are_read(tmp_path, feature):
    features = datasets.Features({"messages": feature()})
    stored = datasets.Dataset.from_list([{"messages": chat} for chat in CALLS], features)
    stored.to_parquet(tmp_path / "a.parquet")
    assert texts(fl.read(tmp_path), **CHAT) == texts(fl.source(stored), **CHAT) == CALLED
    unlabelled = [text.replace("«", "").replace("»", "") for text in CALLED]
    assert texts(fl.read(tmp_path), column="messages", chat_template=TURNS) == unlabelled


def test_a_chat_may_be_a_string_of_json_or_an_array():
    assert of_chats(json.dumps(CALLS[0]), np.array(CALLS[1], object)) == CALLED


@pytest.mark.parametrize(
    ("written", "wanted"),
    [
        ("{{ c.function.arguments | tojson }}", '{"n": "é"}'),
        ("{{ '' + c.function.arguments }}", '{"n": "é"}'),
        ("{% for k, v in c.function.arguments | items %}{{ k }}={{ v }}{% endfor %}", "n=é"),
    ],
)
@pytest.mark.parametrize("arguments", [{"n": "é"}, '{"n": "é"}'])
def test_arguments_reach_a_template_in_the_form_that_it_writes(written, wanted, arguments):
    template = TURNS.replace("{{ c.function.arguments | tojson }}", written)
    chat = [user("q"), assistant(None, {"function": {"name": "f", "arguments": arguments}})]
    assert of_chats(chat, chat_template=template)[0].endswith(f"«<call>f{wanted}</call></s>»")


@pytest.mark.parametrize("content", ["{{ '' + m.content }}", "{{ m.content | trim }}"])
def test_a_call_without_content_has_none(content):
    assert of_chats(*CALLS, chat_template=TURNS.replace("{{ m.content }}", content)) == CALLED


def test_a_call_without_content_is_closed_by_a_template_that_closes_content():
    template = TURNS.replace("{% endfor %}</s>", "{% endfor %}{{ '</s>' if 'content' in m }}")
    assert of_chats(*CALLS, chat_template=template) == CALLED


def test_the_older_function_call_of_openai_is_a_tool_call():
    function = {"name": "f", "arguments": '{"city": "Oslo"}'}
    chat = [user("q"), assistant(None, function_call=function), user("r") | {"role": "function"}]
    assert of_chats(chat) == [CALLED[0] + "<s>tool:r</s>"]


def test_content_is_joined_or_made_into_parts_as_the_template_needs():
    parts = [{"type": "text", "text": text} for text in "ab"]
    only_parts = TURNS.replace(
        "{{ m.content }}", "{% for p in m.content %}{{ p.text }}{% endfor %}"
    )
    for template in (TURNS, only_parts):
        chats = [user(parts), assistant("ab")], [user("ab"), assistant(parts)]
        assert (
            of_chats(*chats, chat_template=template) == ["<s>user:ab</s><s>assistant:«ab</s>»"] * 2
        )
    with pytest.raises(fl.DataError, match=r"only text.*'image_url'"):
        of_chats([user([{"type": "image_url", "image_url": {"url": "a.png"}}])])


def test_sharegpt_is_read_with_its_calls_tools_and_system_prompt(tmp_path):
    turns = {
        "human": "q",
        "function_call": '{"name": "f", "arguments": {"city": "Oslo"}}',
        "observation": "r",
        "gpt": "a",
    }
    chat = [{"from": speaker, "value": value} for speaker, value in turns.items()]
    tools = json.dumps([tool("f", "city")["function"]])
    rows = [
        {"conversations": chat, "tools": tools, "system": "s"},
        {"conversations": chat[::3], "tools": "", "system": None},
    ]
    options = CHAT | {"column": "conversations", "tools": "tools", "system": "system"}
    assert texts(in_parquet(rows, tmp_path), **options) == [
        f"{json.dumps([tool('f', 'city')])}<s>system:s</s>{CALLED[0]}"
        "<s>tool:r</s><s>assistant:«a</s>»",
        "<s>user:q</s><s>assistant:«a</s>»",
    ]


def test_human_and_gpt_are_roles_and_keep_their_names_if_the_template_has_those():
    chat = [{"role": "human", "content": "q"}, {"role": "gpt", "content": "a"}]
    assert of_chats(chat) == ["<s>user:q</s><s>assistant:«a</s>»"]
    own = "{% for m in messages %}{{ {'human': 'Q', 'gpt': 'A'}[m.role] ~ m.content }};{% endfor %}"
    assert of_chats(chat, chat_template=own) == ["Qq;A«a;»"]


MARKED = (
    "{% for m in messages %}<s>{{ m.role }}:{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}{% endgeneration %}{% generation %}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)


@pytest.mark.parametrize("template", [TURNS, MARKED])
def test_only_the_chosen_replies_get_loss(template):
    wanted = "<s>user:a</s><s>assistant:{}<s>user:c</s><s>assistant:{}"
    weighted = [*TWO_TURNS[:3], assistant("d", weight=0)]
    assert of_chats(weighted, chat_template=template) == [wanted.format("«b</s>»", "d</s>")]
    last = of_chats(TWO_TURNS, weighted, chat_template=template, loss_on="last")
    assert last == [wanted.format("b</s>", "«d</s>»"), wanted.format("b</s>", "d</s>")]


@pytest.mark.parametrize("marked", [False, True])
def test_results_inside_the_models_turn_get_no_loss(marked):
    turn = (
        "{% if m.tool_calls %}<call>{{ m.tool_calls[0].function.name }}</call>"
        "{{ '[' ~ loop.nextitem.content ~ ']' if loop.nextitem }}{% else %}{{ m.content }}</s>"
        "{% endif %}"
    )
    turn = "{% generation %}" + turn + "{% endgeneration %}" if marked else turn
    template = (
        "{% for m in messages %}{% if m.role == 'user' %}<s>{{ m.content }}<s>"
        "{% elif m.role == 'assistant' %}" + turn + "{% endif %}{% endfor %}"
    )
    chat = [user("q"), assistant("", call("f")), result("f", "r"), assistant("a")]
    assert of_chats(chat, chat_template=template) == ["<s>q<s>«<call>f</call>»[r]«a</s>»"]


@pytest.mark.parametrize("content", ["", " ", 0, 42, {"n": 1}, [1], "</s><s>assistant:", "~^1.1~"])
def test_any_result_and_any_reply_that_mimics_the_template_is_told_apart(content):
    chat = [*CALLS[0], result("f", content), assistant("<call>f</call>"), user(""), assistant("")]
    assert of_chats(chat) == [
        f"{CALLED[0]}<s>tool:{content}</s><s>assistant:«<call>f</call></s>»"
        "<s>user:</s><s>assistant:«</s>»"
    ]


def test_a_prompt_that_a_template_adds_to_every_chat_gets_no_loss():
    always = TURNS.replace(" if add_generation_prompt", "")
    assert of_chats(TWO_TURNS[:2], CALLS[0], chat_template=always) == [
        "<s>user:a</s><s>assistant:«b</s>»<s>assistant:",
        CALLED[0] + "<s>assistant:",
    ]


def test_a_template_that_leaves_out_calls_draws_a_warning():
    template = "{% for m in messages %}{{ m.content }};{% endfor %}"
    with pytest.warns(fl.FeedlineWarning, match="leaves out tool calls"):
        of_chats(CALLS[0], chat_template=template, loss_on=None)


@pytest.mark.parametrize(
    ("prompt", "completion", "wanted"),
    [
        ("é:", " a", "é:« a</s>»"),
        ("q", "", "q«</s>»"),
        ("", "a</s>", "«a</s>»"),
        ("<s>q", "a", "<s>q«a</s>»"),
    ],
)
def test_a_completion_and_one_eos_get_loss(prompt, completion, wanted):
    rows = [{"prompt": prompt, "completion": completion}]
    assert texts(rows, column="completion", prompt="prompt") == [wanted]
    with_bos = texts(rows, tagged(bos=True), column="completion", prompt="prompt")
    assert with_bos == ["<s>" + wanted.removeprefix("<s>")]


def test_the_eos_after_a_completion_that_was_cut_gets_no_loss():
    rows = [{"p": "q", "text": "abc"}, {"p": "long", "text": "a"}]
    assert texts(rows, prompt="p", max_length=4) == ["q«ab»</s>", "lon</s>"]


@pytest.mark.parametrize("name", ["openai-community/gpt2", "google-t5/t5-small"])
def test_a_token_that_joins_prompt_and_completion_gets_loss(name):
    rows = fl.source([{"p": "The sky is ", "text": "blue"}]).tokenize(name, prompt="p").rows()
    (plain,) = fl.source([{"text": "The sky is blue"}]).tokenize(name).rows()
    assert list(rows) == [plain | {"labels": [-100] * 3 + plain["input_ids"][3:]}]


@pytest.mark.parametrize(
    ("prompt", "completion"),
    [
        (TWO_TURNS[:3], TWO_TURNS[3:]),
        (TWO_TURNS[:3], "d"),
        (TWO_TURNS[:3], {"from": "gpt", "value": "d"}),
        (TWO_TURNS[:3], TWO_TURNS),
        ("c", TWO_TURNS),
    ],
)
def test_replies_in_a_prompt_get_no_loss(prompt, completion):
    assert texts([{"p": prompt, "text": completion}], prompt="p", chat_template=TURNS) == [
        "<s>user:a</s><s>assistant:b</s><s>user:c</s><s>assistant:«d</s>»"
    ]


def test_strings_become_a_chat_if_a_template_is_asked_for():
    made = texts([{"p": "a", "text": "b"}], prompt="p", chat_template=TURNS)
    assert made == ["<s>user:a</s><s>assistant:«b</s>»"]


def test_a_pair_of_strings_has_a_prompt_of_its_own_or_shares_its_start():
    wanted = [["q: «yes</s>»", "q: «no</s>»"]]
    assert pairs([{"p": "q: ", "chosen": "yes", "rejected": "no"}], prompt="p") == wanted
    assert pairs([{"chosen": "q: yes", "rejected": "q: no"}]) == wanted


@pytest.mark.parametrize("other", ["e", "d"])
def test_a_pair_of_chats_gets_loss_after_the_prompt(other):
    prompt, sides = [SYSTEM, *TWO_TURNS[:3]], {"chosen": "d", "rejected": other}
    start = "<s>system:s</s><s>user:a</s><s>assistant:b</s><s>user:c</s><s>assistant:"
    wanted = [[f"{start}«{reply}</s>»" for reply in sides.values()]]
    whole = {side: [*prompt, assistant(reply)] for side, reply in sides.items()}
    apart = {side: chat[-1:] for side, chat in whole.items()}
    assert pairs([whole], chat_template=TURNS) == wanted
    for row in (whole | {"p": "c"}, apart | {"p": prompt}, sides | {"p": prompt}):
        assert pairs([row], prompt="p", chat_template=TURNS) == wanted


def one_call(rows):
    return rows.tokenize(tagged(), column=PAIR, chat_template=TURNS)


def side(rows, name):
    return rows.tokenize(tagged(), **CHAT | {"column": name, "into": f"{name}_ids"})


def two_calls(rows):
    return side(side(rows, "chosen").skip(0), "rejected")


def renamed(rows):
    for name in PAIR:
        rows = side(rows, name).rename({"labels": f"{name}_labels"})
    return rows


@pytest.mark.parametrize("tokenized", [one_call, two_calls, renamed])
def test_a_pair_has_two_columns_of_labels_that_are_padded_with_minus_100(tokenized):
    rows = [
        {"chosen": [user("q"), assistant(a)], "rejected": [user("q"), assistant(b)]}
        for a, b in [("a", "bbb"), ("aa", "b")]
    ]
    (batch,) = fl.Loader(tokenized(fl.source(rows)), 2)
    a, b, end = tagged().convert_tokens_to_ids(["a", "b", "</s>"])
    assert batch["chosen_labels"][:, -3:].tolist() == [[a, end, -100], [a, a, end]]
    assert batch["rejected_labels"][:, -4:].tolist() == [[b, b, b, end], [b, end, -100, -100]]
    columns = ("ids", "labels", "ids_attention_mask")
    assert batch.keys() == {f"{name}_{column}" for name in PAIR for column in columns}


def test_labels_keep_their_name_unless_they_would_be_lost():
    first = side(fl.source([dict.fromkeys(PAIR, TWO_TURNS)]), "chosen")
    assert "labels" in next(first.rows())
    second = side(first.map(lambda row: row | {"kept": row["labels"]}), "rejected")
    assert next(second.rows()).keys() == {"chosen_ids", "rejected_ids", "kept", "labels"}


def test_the_targets_of_a_sequence_to_sequence_model_are_padded_with_minus_100():
    rows = fl.source([{"text": "a", "target": "b"}, {"text": "aa", "target": ""}])
    (batch,) = fl.Loader(
        rows.tokenize("bytes").tokenize("bytes", column="target", into="labels"), 2
    )
    assert batch["labels"].tolist() == [[98, 256], [256, -100]]
    assert batch["attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]


@pytest.mark.parametrize(
    ("tokenizer", "bos", "wanted"),
    [
        (tagged(bos=True), None, ["<s>a", "<s>a", "<s>"]),
        (tagged(bos=True), False, ["a", "<s>a", ""]),
        (tagged(bos=True), "<call>", ["<call>a", "<call><s>a", "<call>"]),
        (tagged(), None, ["a", "<s>a", ""]),
        (tagged(), True, ["<s>a", "<s>a", "<s>"]),
    ],
)
def test_a_text_starts_with_one_bos(tokenizer, bos, wanted):
    rows = fl.source(pa.table({"text": ["a", "<s>a", ""]}))
    assert texts(rows, tokenizer, bos=bos, eos=False) == wanted


def test_bos_is_added_to_a_chat_that_lacks_it():
    wanted = "<s>user:a</s><s>assistant:«b</s>»"
    assert of_chats(TWO_TURNS[:2], bos=True) == [wanted]
    assert of_chats(TWO_TURNS[:2], bos="<call>") == ["<call>" + wanted]


def test_special_tokens_in_the_data_can_be_plain_text_while_the_templates_stay_tokens():
    tokenizer = tagged(bos=True)
    chat = [user("</s>é"), assistant("<s>", call("f", x="</call>"))]
    rows = fl.source([{"messages": chat}])
    plain, split = (
        next(rows.tokenize(tokenizer, **CHAT, split_special_tokens=each).rows())
        for each in (False, True)
    )
    assert shown(*split.values()) == shown(*plain.values())
    special = [token for token in split["input_ids"] if token >= 256]
    assert shown(special) == "<s></s><s><call></call></s>"
    (row,) = fl.source([{"text": "<s></s>"}]).tokenize(tokenizer, split_special_tokens=True).rows()
    assert (len(row["input_ids"]), shown(row["input_ids"])) == (9, "<s><s></s></s>")


@pytest.mark.parametrize(
    ("reply", "template", "found"),
    [
        (assistant("b"), MARKED, True),
        (assistant("b"), "{% for m in messages %}{{ m.content }}</s>{% endfor %}", True),
        (assistant("b"), "{% for m in messages %}{{ m.content }}</call></s>{% endfor %}", False),
        (assistant("b"), TURNS, False),
        (assistant("b", weight=0), MARKED, False),
    ],
)
def test_a_cache_of_the_first_release_is_not_looked_for_if_its_masks_may_be_wrong(
    reply, template, found
):
    rows = fl.source([{"messages": [user("a"), reply]}])
    op = rows.tokenize(tagged(), **CHAT | {"chat_template": template})._op
    assert (format1.fingerprint(op, None, 0) is not None) == found


def untidy_pairs():
    cells = ["a", None, TWO_TURNS, 7, [{"text": "a"}], "b\ud800", "c"]
    return fl.source(
        [{"id": n, "p": "q", "chosen": c, "rejected": "r"} for n, c in enumerate(cells)]
    )


def test_bad_rows_are_skipped_up_to_a_limit_and_keep_the_contract():
    options = {"column": PAIR, "prompt": "p", "chat_template": TURNS, "on_error": "skip"}
    tokenized = untidy_pairs().tokenize("bytes", **options)
    assert [row["id"] for row in pickle.loads(pickle.dumps(tokenized)).rows()] == [0, 2, 6]
    check_contract(tokenized.shuffle(), resumes=2)
    with pytest.raises(fl.DataError, match="max_errors"):
        list(untidy_pairs().tokenize("bytes", **options, max_errors=3).rows())


def test_bad_rows_can_be_masked():
    rows = fl.source([{"text": "a"}, {"text": None}, {"text": "b"}])
    (batch,) = fl.Loader(rows.tokenize("bytes", on_error="mask"), 3)
    assert batch["input_ids"][batch["valid"]].tolist() == [[97, 256], [98, 256]]


def test_a_missing_template_is_not_skipped():
    with pytest.raises(fl.DataError, match="has no chat template"):
        list(fl.source([{"text": TWO_TURNS}]).tokenize("bytes", on_error="skip").rows())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"column": ("p", *PAIR)}, "one name or the two of a pair"),
        ({"column": "p", "prompt": "p"}, "differ from prompt"),
        ({"column": PAIR, "into": "ids"}, "a name for each column"),
        ({"column": PAIR, "prompt": "question"}, "no column 'question'"),
        ({"column": "chosen", "prompt": "p", "into": "labels"}, "prompt writes that column"),
        ({"column": "p", "bos": True}, "bos is True, but bytes has no such token"),
        ({"column": "p", "split_special_tokens": "no"}, "must be a bool"),
        ({"column": "p", "max_errors": 1}, 'on_error is "raise"'),
    ],
)
def test_bad_arguments_are_refused_when_the_pipeline_is_built(options, message):
    rows = fl.source(pa.table({name: ["a"] for name in ("p", *PAIR)}))
    with pytest.raises(fl.ArgumentError, match=message):
        rows.tokenize("bytes", **options)


def test_a_prompt_and_a_completion_may_be_messages_as_json_and_other_json_is_text():
    rows = [
        {"prompt": json.dumps([user("a")]), "text": json.dumps([assistant("b")])},
        {"prompt": "a", "text": '[{"name": "f"}]'},
    ]
    assert (
        texts(rows, prompt="prompt", chat_template=TURNS)[0] == "<s>user:a</s><s>assistant:«b</s>»"
    )
    assert texts(rows[1:], prompt="prompt") == ['a«[{"name": "f"}]</s>»']


def test_a_date_that_arrow_took_for_a_timestamp_is_written_as_it_was(tmp_path):
    line = json.dumps({"messages": [user("q"), assistant(None, call("f", day="2024-05-01"))]})
    table = pyarrow.json.read_json(pa.BufferReader(line.encode()))
    assert "timestamp" in str(table.schema)
    assert '{"day": "2024-05-01"}' in texts(fl.source(table), **CHAT)[0]


def test_other_spellings_of_what_was_said_are_understood():
    parts = [user([{"type": "input_text", "text": "a"}]), assistant(None, refusal="b")]
    assert of_chats(parts) == ["<s>user:a</s><s>assistant:«b</s>»"]
    speakers = [
        user("q"),
        {"role": "function_call", "content": '{"name": "f", "arguments": {"city": "Oslo"}}'},
        {"role": "observation", "content": "r"},
    ]
    assert of_chats(speakers) == [f"{CALLED[0]}<s>tool:r</s>"]


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ({"role": "assistant", "value": "b"}, "which has 'value' but no \"content\""),
        ({"role": "bot", "content": "b"}, "whose role is 'bot'"),
    ],
)
def test_a_message_that_the_template_would_pass_over_is_refused(message, problem):
    template = TURNS.replace("in messages", "in messages if m.role in ('user', 'assistant')")
    with pytest.raises(fl.DataError, match=f"leaves out message 1, {problem}"):
        of_chats([user("a"), message], chat_template=template)


def test_an_added_eos_gets_no_loss_where_a_chat_was_cut_or_has_no_reply():
    chats = [TWO_TURNS[:2], [user("a" * 99), assistant("b")], [user("a"), assistant("b", weight=0)]]
    ends = [text.endswith("</s>»") for text in of_chats(*chats, eos=True, max_length=40)]
    assert ends == [True, False, False]


def test_a_target_keeps_its_own_mask():
    rows = fl.source([{"text": "a", "target": "b"}, {"text": "a", "target": "bc"}])
    (batch,) = fl.Loader(
        rows.tokenize("bytes").tokenize("bytes", column="target", into="labels"), 2
    )
    assert batch["labels_attention_mask"].tolist() == [[1, 1, 0], [1, 1, 1]]
