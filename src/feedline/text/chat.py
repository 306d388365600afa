"""Renders chat messages as text, and finds the stretches of that text that get loss."""

import re
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from feedline.errors import listed, warn
from feedline.text.messages import Message, function_of, parsed
from feedline.text.replies import MarkedChat, ReplySpan, TurnSyntax
from feedline.text.template import CLOSE, OPEN, ChatTemplate

_TOOLS_OR_REASONING = re.compile("tool_call|think|channel", re.IGNORECASE)
_USUAL_ROLES = ("system", "developer", "user", "assistant", "tool", "function")
_IN_PLACE_OF_CONTENT = ("tool_calls", "function_call", "reasoning_content")
_NOT_SAID = ("role", "name", "tool_call_id")
_BRACKET = re.compile(f"[{OPEN}{CLOSE}]")


class RenderedChat(NamedTuple):
    text: str
    cuts: Sequence[int] = ()
    """Where loss starts and ends in the text, in turn."""


class Chat:
    """A tokenizer's chat templates.

    A reply is what the template marks with `{% generation %}`. Without such markers, it is all that
    an assistant's message adds to its prompt, up to the token that ends the turn.
    """

    def __init__(
        self, templates: Mapping[str, str], variables: Mapping[str, Any], added: Sequence[str]
    ) -> None:
        """`added` are the texts that the tokenizer always makes one token of."""
        self._variables, self._added = variables, added
        self._syntax = {
            name: TurnSyntax(ChatTemplate(source, self._variables), added)
            for name, source in templates.items()
        }

    def check(self) -> None:
        for each in self._syntax.values():
            each.template.check()

    def is_plain(self, *, labelled: bool) -> bool:
        """Whether the templates are so simple that release 0.1.0 made the same rows with them.

        Such a template writes neither tool calls nor reasoning, and ends a reply that it does not
        mark with one token at most.
        """
        return not any(
            _TOOLS_OR_REASONING.search(each.template.source)
            or (
                labelled
                and not each.template.has_markers
                and each.closing.strip() not in ("", *self._added)
            )
            for each in self._syntax.values()
        )

    def render(
        self, messages: list[Message], tools: Any, skipped: Collection[int] | None
    ) -> RenderedChat:
        """Render a chat. `skipped` lists the turns without loss. None asks for no cuts."""
        with_tools = (tools or self._variables.get("tools")) and "tool_use" in self._syntax
        syntax = self._syntax["tool_use" if with_tools else "default"]
        given, messages = messages, syntax.template.adapted(messages)
        text = syntax.template.render(messages, tools)
        for turn, message in enumerate(given):
            if problem := _lost_text(message, syntax.template, text):
                raise ValueError(f"it leaves out message {turn}, {problem}")
        _warn_of_lost_calls(messages, text)
        if skipped is None:
            return RenderedChat(text)
        spans = None
        if syntax.template.has_markers:
            spans = _marked_replies(syntax, messages, tools, text, not skipped)
        if spans is None:
            spans = MarkedChat(syntax, messages, tools, text).replies()
        chosen = [span for span in spans if span.turn not in skipped and span.start < span.end]
        return RenderedChat(text, [cut for span in chosen for cut in (span.start, span.end)])


def _marked_replies(
    syntax: TurnSyntax, messages: list[Message], tools: Any, text: str, every: bool
) -> list[ReplySpan] | None:
    """Find the `{% generation %}` blocks, or return None if they cannot be trusted.

    `every` says that all replies get loss.
    """
    bracketed = syntax.template.render(messages, tools, brackets=True)
    parts = _BRACKET.split(bracketed)
    in_turn = "".join(_BRACKET.findall(bracketed)) == (OPEN + CLOSE) * (len(parts) // 2)
    if not in_turn or "".join(parts) != text:
        return None
    cuts = list(accumulate(map(len, parts[:-1])))
    blocks = list(zip(cuts[::2], cuts[1::2], strict=True))
    if any(message["role"] == "tool" for message in messages):
        marked = MarkedChat(syntax, messages, tools, text)
        if any(marked.holds_a_result(*block) for block in blocks):
            return None
    if every:  # Then it does not matter which turn a block belongs to.
        return [ReplySpan(0, *block) for block in blocks]
    # A template may split a reply into several blocks, or join several in one.
    replies = MarkedChat(syntax, messages, tools, text).replies()
    starts = [0, *(reply.start for reply in replies[1:])]
    return [
        ReplySpan(reply.turn, max(start, low), min(end, high))
        for reply, low, high in zip(replies, starts, [*starts[1:], len(text)], strict=True)
        for start, end in blocks
        if start < high and end > low
    ]


def _lost_text(message: Message, template: ChatTemplate, text: str) -> str | None:
    """Say why a message is missing from the text, if it is. Templates skip what is unknown."""
    role, content = message["role"], message.get("content")
    if role not in _USUAL_ROLES and isinstance(content, str) and not template.renders(role):
        return f"whose role is {role!r}" if content.strip() else None
    if content is not None or not message.keys().isdisjoint(_IN_PLACE_OF_CONTENT):
        return None
    said = {k: v for k, v in message.items() if isinstance(v, str) and k not in _NOT_SAID}
    if not said or any(key in template.source and each in text for key, each in said.items()):
        return None
    return f'which has {listed(said)} but no "content"'


def _warn_of_lost_calls(messages: list[Message], text: str) -> None:
    calls = (function_of(call) for each in messages for call in each.get("tool_calls") or ())
    if not all(_shows(call, text) for call in calls):
        warn(
            "tokenize: the chat template leaves out tool calls that the messages have. Pass a "
            "chat_template that writes them, or drop such chats with filter."
        )


def _shows(function: Mapping[str, Any], text: str) -> bool:
    if str(function.get("name", "")) in text:
        return True
    arguments = parsed(function.get("arguments"))
    return isinstance(arguments, dict) and bool(arguments) and all(key in text for key in arguments)
