"""Renders a chat template, and brings messages into the form that it wants.

Templates disagree on whether content is a string or a list of parts, on whether a call's arguments
are a dict or JSON, and on what a call without content looks like. Given the other form, most write
something wrong and raise nothing. So each is tried once on small chats.
"""

import json
import re
from collections.abc import Callable, Mapping
from datetime import datetime
from functools import cached_property, lru_cache
from typing import Any, NoReturn

from feedline.errors import ArgumentError, MissingExtraError, require
from feedline.text.messages import (
    ROLE_ALIASES,
    Message,
    as_result,
    calls_of,
    function_of,
    parsed,
    with_function,
)

OPEN, CLOSE = "\ufdd0", "\ufdd1"
"""Two of the code points that Unicode keeps for a program's own use. They bracket a reply."""
_BRACKETS = "with brackets"
"""The name of a variable. It has a space, so that no template can use it."""
_TODAY = datetime(2025, 1, 1)
"""With the real date, a resumed run would get other tokens, and so could ranks at midnight."""
_HAS_MARKERS = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
_PROBE = "4816"
"""The content of trial messages. Digits survive any change of case and any escaping."""
_TOOL = {"name": "f", "description": "d", "parameters": {"type": "object", "properties": {}}}
_NO_CONTENT: list[Message] = [{}, {"content": ""}, {"content": None}]


class ChatTemplate:
    def __init__(self, source: str, variables: Mapping[str, Any]) -> None:
        self.source, self.variables = source, variables
        self.has_markers = bool(_HAS_MARKERS.search(source))
        self._roles = {
            usual: alias
            for alias, usual in ROLE_ALIASES.items()
            if self._quotes(alias) and not self._quotes(usual)
        }
        self._content_forms: dict[str, list[type]] = {}

    def check(self) -> None:
        try:
            _compile(self.source)
        except MissingExtraError:
            raise
        except Exception as error:
            raise ArgumentError(f"tokenize: the chat template is faulty: {error}") from error

    def render(
        self, messages: list[Message], tools: Any, *, prompt: bool = False, brackets: bool = False
    ) -> str:
        """Render a chat. `prompt` adds the generation prompt, and `brackets` marks the replies."""
        if self._roles:
            messages = [{**m, "role": self._roles.get(m["role"], m["role"])} for m in messages]
        given = {"tools": None, "documents": None, **self.variables}
        given |= {"messages": messages, "add_generation_prompt": prompt, _BRACKETS: brackets}
        if tools:
            given["tools"] = tools
        return str(_compile(self.source).render(given))

    def attempt(self, messages: list[Message], *, prompt: bool = False) -> str:
        """Render a chat that was made up to try the template. The text is empty if that fails."""
        _compile(self.source)  # A faulty template must raise, and not count as a failed trial.
        for tools in (None, [{"type": "function", "function": _TOOL}]):
            try:
                return self.render(messages, tools, prompt=prompt)
            except Exception:  # A template may raise anything.
                continue
        return ""

    def adapted(self, messages: list[Message]) -> list[Message]:
        """Convert messages to forms that the template renders. A form that it takes is kept."""
        result: list[Message] = []
        legacy = False
        for given in messages:
            message = dict(given)
            if "function_call" in message and "function_call" not in self.source:
                legacy, message["tool_calls"] = True, calls_of([message["function_call"]], result)
            elif legacy and message["role"] == "function":
                message = as_result(message, result)
            elif message["role"] == "developer" and not self._forms("developer"):
                message["role"] = "system"
            if calls := message.get("tool_calls"):
                message["tool_calls"] = list(map(self._adapted_call, calls))
            if calls and not message.get("content") and (usable := self._calls_without_content):
                own = {"content": message.pop("content")} if "content" in message else {}
                message |= own if own in usable else usable[0]
            else:
                message["content"] = self._adapted_content(message)
            result.append(message)
        return result

    def saying(self, role: str, text: str) -> Message:
        return self.adapted([{"role": role, "content": text}])[0]

    def renders(self, role: str) -> bool:
        return self._quotes(role) or bool(self._forms(role))

    def _adapted_content(self, message: Message) -> Any:
        content, forms = message.get("content", ""), self._forms(message["role"])
        if isinstance(content, str):
            return _parts(content) if forms == [list] else content
        if not is_parts(content) or list in forms or not forms:
            return content
        if other := next((part["type"] for part in content if "text" not in part), None):
            raise ValueError(f"it takes only text, but a message has a part of type {other!r}")
        return "".join(part["text"] for part in content)

    def _adapted_call(self, call: Any) -> Any:
        arguments, forms = function_of(call).get("arguments"), self._argument_forms
        if isinstance(arguments, str) and forms == [dict]:
            return with_function(call, arguments=parsed(arguments.strip() or "{}"))
        if isinstance(arguments, dict) and forms == [str]:
            return with_function(call, arguments=_to_json(arguments))
        return call

    def _forms(self, role: str) -> list[type]:
        """Find out which of `str` and `list` the template renders as the content of this role."""
        if role not in self._content_forms:
            plain, parts = (self._with_content(role, form) for form in (str, _parts))
            dumped = re.search(r"""["']type["']: ?["']text["']""", parts)
            works = {str: _PROBE in plain, list: _PROBE in parts and not dumped}
            self._content_forms[role] = [form for form in works if works[form]]
        return self._content_forms[role]

    def _with_content(self, role: str, form: Callable[[str], Any]) -> str:
        message = {"role": role, "content": form(_PROBE)}
        if role == "user":
            return self.attempt([message])
        question = self.saying("user", "q")
        if role in ("system", "developer"):
            return self.attempt([message, question])
        if role == "assistant":
            return self.attempt([question, message])
        before = self.adapted([question, _calling({})])
        return self.attempt([*before, {**as_result(message, before), "role": role}])

    @cached_property
    def _argument_forms(self) -> list[type]:
        """Which of `dict` and `str` the template renders rightly as the arguments of a call."""
        arguments = {"k": _PROBE}
        as_dict, as_json = (
            max((self._with_call(each, content) for content in _NO_CONTENT), key=_shows_probe)
            for each in (arguments, _to_json(arguments))
        )
        works = {dict: _PROBE in as_dict, str: _PROBE in as_json}
        if works[dict] and repr(arguments) not in as_dict:
            works[str] = as_json == as_dict
        return [form for form in works if works[form]]

    @cached_property
    def _calls_without_content(self) -> list[Message]:
        """Those of `_NO_CONTENT` with which the template renders a call that has no content."""
        arguments = {"k": _PROBE} if dict in self._argument_forms else _to_json({"k": _PROBE})
        absent, empty, null = (self._with_call(arguments, content) for content in _NO_CONTENT)
        if empty.startswith(absent) and empty.strip() != absent.strip():
            absent = ""  # It ends the turn only after content.
        texts = zip(_NO_CONTENT, (absent, empty, null), strict=True)
        return [content for content, text in texts if _PROBE in text]

    def _with_call(self, arguments: Any, content: Message) -> str:
        return self.attempt([self.saying("user", "q"), _calling(arguments) | content])

    def _quotes(self, word: str) -> bool:
        return f'"{word}"' in self.source or f"'{word}'" in self.source


def is_parts(content: Any) -> bool:
    """Whether the content is a list of parts. A tool's result may be a list of anything."""
    return isinstance(content, list) and all(
        isinstance(part, dict)
        and isinstance(kind := part.get("type"), str)
        and ("text" in part or kind in part or kind.endswith(("image", "audio", "video")))
        for part in content
    )


def _parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}]


def _calling(arguments: Any) -> Message:
    return {
        "role": "assistant",
        "tool_calls": calls_of([{"name": "f", "arguments": arguments}], []),
    }


def _shows_probe(text: str) -> bool:
    return _PROBE in text


@lru_cache(maxsize=32)
def _compile(source: str) -> Any:
    """Compile the template in Jinja's sandbox, with what Transformers offers to templates."""
    require("jinja2", extra="chat", purpose="A chat template")
    from jinja2 import ext, nodes, sandbox

    class Generation(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
            call = self.call_method("block", [nodes.ContextReference()])
            return nodes.CallBlock(call, [], [], body).set_lineno(line)

        def block(self, context: Any, caller: Any) -> str:
            return f"{OPEN}{caller()}{CLOSE}" if context[_BRACKETS] else str(caller())

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    return environment.from_string(source)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Stands in for Jinja's own filter, which escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
