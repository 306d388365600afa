"""Masks on every chat template that TRL ships."""

import importlib.util
import re
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest
from chats import assistant, call, result, shown, tagged, tool, user
from transformers.utils import chat_template_utils

import feedline as fl

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:.*leaves out tool calls")]

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
SOURCES = {path.stem: path.read_text("utf-8") for path in sorted(FOLDER.glob("*.jinja"))}
MARKER = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")
TAG = r"<[^<>\s'\"{}]+>|\[/?[A-Z_]+\]"
TOOLS = [tool("weather", "city"), tool("clock", "zone")]
WEATHER, CLOCK = call("weather", city="OWN5"), call("clock", zone="OWN6")
# What the model writes is named OWN, and all else FOREIGN.
CHATS = {
    "plain": [user("FOREIGN1"), assistant("OWN1 é"), user(" FOREIGN2\n"), assistant("OWN2")],
    "system": [{"role": "system", "content": "FOREIGN0"}, user("FOREIGN1"), assistant("OWN1")],
    "greeting": [
        {"role": "system", "content": "FOREIGN0"},
        assistant("OWN1"),
        user("FOREIGN1"),
        assistant("OWN2"),
    ],
    "reasoning": [
        user("FOREIGN1"),
        assistant("OWN1", reasoning_content="OWN3", thinking="OWN3"),
        user("FOREIGN2"),
        assistant("OWN2", reasoning_content="OWN4", thinking="OWN4"),
    ],
    "calls": [
        user("FOREIGN1"),
        assistant("", WEATHER),
        result("weather", "FOREIGN3"),
        assistant("OWN1"),
        user("FOREIGN2"),
        assistant("", CLOCK),
    ],
    "calls with text": [
        user("FOREIGN1"),
        assistant("OWN0", WEATHER, CLOCK),
        result("weather", "FOREIGN3"),
        result("clock", "FOREIGN4"),
        assistant("OWN1"),
    ],
}
OTHER_STARTS = [
    "deepseekv4_1_flash",
    "diffusion_gemma",
    "gemma4_v10",
    "laguna",
    "lfm2_2_5",
    "lfm3",
    "minicpmv4_7",
    "muse_spark",
    "nemotron_3",
    "qwen3_5_nothink",
    "qwen3_6_v2",
    "qwen3_8_v2",
    "smollm3",
]
"""Their markers do not always start where their own generation prompt ends."""


@pytest.fixture(autouse=True)
def the_same_date(monkeypatch):
    clock = SimpleNamespace(now=lambda: datetime(2025, 1, 1))
    monkeypatch.setattr(chat_template_utils, "datetime", clock)


def ours(source, tokenizer):
    """Each chat as `shown`, unless it is refused."""
    rows = [
        {"name": name, "messages": chat, "tools": TOOLS if "calls" in name else None}
        for name, chat in CHATS.items()
    ]
    options = {"column": "messages", "tools": "tools", "loss_on": "assistant", "on_error": "skip"}
    made = fl.source(rows).tokenize(tokenizer, chat_template=source, **options).rows(workers=0)
    return {row["name"]: shown(row["input_ids"], row["labels"], tokenizer) for row in made}


def forms(chat):
    """The chat as it is, and in the other forms that some templates need."""
    yield chat
    for content in ("", None):
        for encode in (lambda arguments: arguments, as_json):
            yield [with_calls(message, content, encode) for message in chat]
    yield [m | {"content": [{"type": "text", "text": m["content"]}]} for m in chat]


def as_json(arguments):
    return str(arguments).replace("'", '"')


def with_calls(message, content, encode):
    if "tool_calls" not in message:
        return message
    calls = [
        each | {"function": each["function"] | {"arguments": encode(each["function"]["arguments"])}}
        for each in message["tool_calls"]
    ]
    return message | {"content": message["content"] or content, "tool_calls": calls}


def theirs(source, name):
    """Transformers' renderings of a chat, as `shown`."""
    for chat in forms(CHATS[name]):
        try:
            (text,), (blocks,) = chat_template_utils.render_jinja_template(
                [chat],
                tools=TOOLS if "calls" in name else None,
                chat_template=source,
                return_assistant_tokens_mask=True,
                bos_token="<s>",
                eos_token="</s>",
            )
        except Exception:
            continue
        for start, end in reversed(blocks):
            text = f"{text[:start]}«{text[start:end]}»{text[end:]}"
        yield text.replace("»«", "").replace("«»", "")


def bare(text):
    return re.sub("[«»]", "", text)


def tight(text):
    """Without white space, nor the EOS that Phi's templates add to a chat after its last turn."""
    text = re.sub(r"\s", "", text).replace("»«", "").replace("«»", "")
    return text.replace("<|end|></s>»", "<|end|>»</s>")


def ends(text):
    return [len(bare(text[: found.start()])) for found in re.finditer("»", text)]


def check_the_right_text_is_learnt(text):
    learnt, rest = " ".join(re.findall("«(.*?)»", text, re.S)), re.sub("(?s)«.*?»", " ", text)
    assert "FOREIGN" not in learnt
    assert "Looks it up" not in learnt
    assert "OWN" not in rest
    for stretch in re.findall("«([^»]*)»(?=.*FOREIGN)", text, re.S):
        assert re.search(rf"(?:{TAG})\s*$", stretch)


def test_there_are_templates():
    assert len(SOURCES) > 100
    assert sum(bool(MARKER.search(source)) for source in SOURCES.values()) > 50


@pytest.mark.parametrize("template", SOURCES)
def test_the_text_is_that_of_transformers_and_only_replies_get_loss(template):
    source = SOURCES[template]
    tokenizer = tagged(*sorted(set(re.findall(TAG, source))))
    unmarked = MARKER.sub(lambda m: f"{m[1]} {'endif' if m[2] else 'if true'} {m[3]}", source)
    made = ours(source, tokenizer)
    found = made if unmarked == source else ours(unmarked, tokenizer)
    assert "plain" in made
    assert made.keys() == found.keys()

    for name in CHATS:
        if name not in made:
            assert not list(theirs(source, name))
            continue
        wanted = next(text for text in theirs(source, name) if bare(text) == bare(made[name]))
        check_the_right_text_is_learnt(found[name])
        if unmarked != source:
            assert made[name] == wanted
            if not template.startswith(tuple(OTHER_STARTS)):
                assert tight(found[name]) == tight(wanted)
            assert set(ends(tight(found[name]))) <= set(ends(tight(wanted)))


@pytest.mark.parametrize(
    ("template", "chat", "wanted"),
    [
        ("qwen2_5", "calls", "}}\n</tool_call><|im_end|>»\n<|im_start|>user"),
        ("qwen3", "calls", "}}\n</tool_call><|im_end|>»\n<|im_start|>user"),
        ("qwen3", "plain", "assistant\n«<think>\n\n</think>\n\nOWN2<|im_end|>»"),
        ("glm4moe", "calls", "</tool_call><|observation|>»"),
        ("gptoss", "system", "assistant«<|channel|>final<|message|>OWN1<|return|>»"),
        ("gemma4", "calls with text", "<tool_response|>«OWN0<turn|>»"),
        ("cohere2", "system", "«OWN1<|END_RESPONSE|><|END_OF_TURN_TOKEN|>»"),
    ],
)
def test_end_tokens_and_what_follows_the_prompt_get_loss(template, chat, wanted):
    source = SOURCES[template]
    assert wanted in ours(source, tagged(*sorted(set(re.findall(TAG, source)))))[chat]
