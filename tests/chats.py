"""Messages, and a tokenizer whose tokens are bytes and tags, so that a mask can be read as text."""

from functools import cache
from itertools import groupby

import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

import feedline as fl

TURNS = (
    "{{ tools | tojson if tools }}{% for m in messages %}<s>{{ m.role }}:{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "</call>{% endfor %}</s>{% endfor %}{{ '<s>assistant:' if add_generation_prompt }}"
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content, *calls, **more):
    return {"role": "assistant", "content": content, **more} | (
        {"tool_calls": list(calls)} if calls else {}
    )


def call(name, **arguments):
    function = {"name": name, "arguments": arguments}
    return {"id": name.ljust(9, "0"), "type": "function", "function": function}


def result(name, content):
    return {"role": "tool", "name": name, "tool_call_id": name.ljust(9, "0"), "content": content}


def tool(name, parameter):
    properties = {parameter: {"type": "string", "description": "Which one"}}
    parameters = {"type": "object", "properties": properties, "required": [parameter]}
    function = {"name": name, "description": "Looks it up", "parameters": parameters}
    return {"type": "function", "function": function}


@cache
def tagged(*tags, bos=False):
    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<s>", "</s>", "<call>", "</call>", *tags])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<s> $A", special_tokens=[("<s>", 256)]
        )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    )


def shown(ids, labels=None, tokenizer=None):
    """The text, with each stretch that gets loss between « and »."""
    decode = (tokenizer or tagged()).backend_tokenizer.decode
    pairs = list(zip(ids, labels or [-100] * len(ids), strict=True))
    assert all(label in (token, -100) for token, label in pairs)
    return "".join(
        ("«{}»" if learnt else "{}").format(decode([token for token, _ in run], False))
        for learnt, run in groupby(pairs, lambda pair: pair[1] != -100)
    )


def texts(rows, tokenizer=None, **options):
    """What `tokenize` makes of a list of rows or of a pipeline, as `shown`."""
    rows, tokenizer = fl.source(rows) if isinstance(rows, list) else rows, tokenizer or tagged()
    made = rows.tokenize(tokenizer, **options).rows(workers=0)
    return [shown(row["input_ids"], row.get("labels"), tokenizer) for row in made]
