"""Converts the many ways in which data sets store a chat to OpenAI's messages."""

import json
from collections.abc import Callable, Mapping
from datetime import date
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.old_arrow import is_json

Message: TypeAlias = dict[str, Any]

ROLE_ALIASES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_SHAREGPT_ROLES = {**ROLE_ALIASES, "chatgpt": "assistant", "observation": "tool"}
_REASONING = ("reasoning_content", "thinking", "reasoning")
_MAY_BE_NULL = ("default", "const", "strict")
"""The keys of a tool's schema for which null is a value."""


def stored_cells(values: column.Column) -> list[Any]:
    """Restore the cells to what they were before Arrow held them.

    A struct loses the null keys that it took from other rows, and JSON is decoded. A column that is
    JSON as a whole may be meant as text, so there only a chat is decoded.
    """
    cells = column.cells(values)
    if not isinstance(values, pa.Array):
        return cells
    if is_json(values.type):
        return [parsed_chat(cell) for cell in cells]
    restore = _restorer(values.type)
    return [None if cell is None else restore(cell) for cell in cells]


@lru_cache(maxsize=256)
def _restorer(kind: pa.DataType) -> Callable[[Any], Any]:
    if is_json(kind):
        return parsed
    if pa.types.is_struct(kind):
        fields = {field.name: _restorer(field.type) for field in kind}
        return lambda cell: {k: fields[k](v) for k, v in cell.items() if v is not None}
    if pa.types.is_map(kind):
        value = _restorer(kind.item_type)
        return lambda cell: {k: None if v is None else value(v) for k, v in cell}
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        item = _restorer(kind.value_type)
        return lambda cell: [None if each is None else item(each) for each in cell]
    return lambda cell: cell


def parsed(value: Any) -> Any:
    """Decode a string of JSON. Any other value stays as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except ValueError:
        return value


def parsed_chat(cell: Any) -> Any:
    """Decode a string of JSON that holds a chat. Any other value stays as it is."""
    held = parsed(cell)
    return held if is_chat(held) else cell


def holds_messages(cell: Any) -> bool:
    """Whether the cell is a chat as JSON. Any other JSON may be the text of a completion."""
    held = parsed(cell) if isinstance(cell, str) and cell.lstrip()[:1] == "[" else None
    return is_chat(held) and all(
        isinstance(each, Mapping) and ("role" in each or {"from", "value"} <= each.keys())
        for each in held or ()
    )


def is_chat(cell: Any) -> bool:
    if isinstance(cell, np.ndarray):  # As pandas holds a list.
        cell = list(cell) if cell.ndim == 1 else None
    return isinstance(cell, list | tuple) and bool(cell) and isinstance(parsed(cell[0]), Mapping)


def is_sharegpt(cell: Any) -> bool:
    cell = parsed_chat(cell)
    return is_chat(cell) and "role" not in parsed(cell[0])


def messages_of(cell: Any) -> list[Message]:
    given = [parsed(each) for each in cell]
    for each in given:
        keys = {k for k, v in each.items() if v is not None} if isinstance(each, Mapping) else set()
        if "role" not in keys and not {"from", "value"} <= keys:
            raise ValueError(
                f'a message must be a dict with a "role", or with "from" and "value", but one is '
                f"{each!r:.60}"
            )
    # A user's message has `tool_calls` only where Arrow filled in the keys of other messages. A
    # `map` may have turned such a column into dicts, whose nulls are then no part of the data.
    filled = any(each.get("role") == "user" and "tool_calls" in each for each in given)
    # LLaMA-Factory writes ShareGPT's names for speakers under OpenAI's keys.
    speakers = any(each.get("role") == "function_call" for each in given)
    messages: list[Message] = []
    for each in given:
        message = {key: to_json_types(value) for key, value in each.items() if value is not None}
        if speakers and message.get("role") in ("function_call", "observation"):
            message |= {"from": message.pop("role"), "value": message.pop("content", "")}
        if filled:
            message = _without_nulls(message)
        messages.append(_openai(message) if "role" in message else _sharegpt(message, messages))
    return messages


def _openai(message: Message) -> Message:
    message["role"] = ROLE_ALIASES.get(message["role"], message["role"])
    if not message.get("content") and isinstance(message.get("refusal"), str):
        message["content"] = message["refusal"]
    content = message.get("content")
    for part in content if isinstance(content, list) else ():
        if isinstance(part, dict) and part.get("type") in ("input_text", "output_text"):
            part["type"] = "text"
    if calls := message.get("tool_calls"):
        message["tool_calls"] = [parsed(call) for call in _as_list(parsed(calls))]
    if reasoning := [message[key] for key in _REASONING if key in message]:
        return {"thinking": reasoning[0], **message, "reasoning_content": reasoning[0]}
    return message


def _sharegpt(given: Message, earlier: list[Message]) -> Message:
    speaker, value = given.pop("from"), given.pop("value")
    if speaker == "function_call":
        functions = _as_list(parsed(value))
        if not all(isinstance(each, dict) and "name" in each for each in functions):
            raise ValueError(f'a function_call must be JSON with a "name", not {value!r:.60}')
        return _openai({"role": "assistant", "tool_calls": calls_of(functions, earlier), **given})
    message = {"role": _SHAREGPT_ROLES.get(speaker, speaker), "content": value, **given}
    return _openai(as_result(message, earlier) if message["role"] == "tool" else message)


def calls_of(functions: list[Any], earlier: list[Message]) -> list[dict[str, Any]]:
    """Make tool calls for a format that has no ids. Mistral's templates want 9 characters."""
    return [
        {"id": f"c{len(earlier):05}{number:03}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]


def as_result(message: Message, earlier: list[Message]) -> Message:
    """Make the message a tool's, and tie it to the next call that has no result yet."""
    for results, before in enumerate(reversed(earlier)):
        if before["role"] != "tool":
            for call in before.get("tool_calls", [])[results : results + 1]:
                tie = {"tool_call_id": call.get("id"), "name": function_of(call).get("name")}
                message = {**_without_nulls(tie), **message}
            break
    return {**message, "role": "tool"}


def function_of(call: Any) -> dict[str, Any]:
    """The part of a tool call that has its name and arguments."""
    function = call.get("function", call) if isinstance(call, dict) else None
    return function if isinstance(function, dict) else {}


def with_function(call: dict[str, Any], **changes: Any) -> dict[str, Any]:
    function = {**function_of(call), **changes}
    return {**call, "function": function} if "function" in call else function


def tools_of(cell: Any, *, bare: bool) -> Any:
    """Read the schemas of a row's tools.

    Parquet cannot hold schemas of many shapes, so data sets often store them as JSON. `bare` says
    that they may lack the dict around the function, as in ShareGPT.
    """
    if isinstance(cell, str):
        tools = json.loads(cell) if cell.strip() else None
    else:
        tools = to_json_types(cell)
        if _has_stray_null(tools):
            tools = _without_nulls(tools)
    if not tools or not isinstance(tools, list):
        return tools or None
    tools = [parsed(each) for each in tools]
    return [
        t if not bare or "function" in t else {"type": "function", "function": t} for t in tools
    ]


def _has_stray_null(value: Any) -> bool:
    if isinstance(value, dict):
        return any(
            key not in _MAY_BE_NULL if item is None else _has_stray_null(item)
            for key, item in value.items()
        )
    return isinstance(value, list) and any(map(_has_stray_null, value))


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def to_json_types(value: Any) -> Any:
    """Convert to JSON's types. A template is untrusted code, so it gets no object with methods."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {to_json_types(key): to_json_types(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_json_types(item) for item in value]
    if isinstance(value, np.generic | np.ndarray):
        return to_json_types(value.tolist())
    if isinstance(value, date):  # Arrow's reader of JSON makes timestamps of dates.
        return value.isoformat().removesuffix("T00:00:00")
    return str.__str__(value) if isinstance(value, str) else f"<{type(value).__name__}>"
