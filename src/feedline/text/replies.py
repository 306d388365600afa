"""Finds the assistant's replies in the text of a template that does not mark them.

A reply is what the model would have to generate: all from the end of the generation prompt to the
token that ends the turn. The text of the turns so far does not tell where that is, since templates
drop old reasoning and move the system prompt. So the chat is rendered again with a mark in each
message, and its text is compared with that of a part of the chat, from a mark that both have.
"""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from feedline.text.messages import Message, function_of, with_function
from feedline.text.template import ChatTemplate, is_parts

Mark: TypeAlias = tuple[int, int]
"""A message's number, and where in it: `_START`, `_END`, or `_CALL` plus the number of a call."""

_START, _END, _CALL = range(3)
_REMEDY = "Mark the replies in the template with {% generation %}"
_WORD = re.compile(r"\w+")


class ReplySpan(NamedTuple):
    turn: int
    start: int
    end: int


class TurnSyntax:
    """Knows the tokens that a template writes, and how it ends a reply."""

    def __init__(self, template: ChatTemplate, added: Sequence[str]) -> None:
        self.template = template
        known = " ".join([template.source, *map(str, template.variables.values())])
        written = sorted((t for t in added if t.strip() and t in known), key=len, reverse=True)
        token = "|".join([*map(re.escape, written), r"<\|[^<>\s]+\|>"])
        self._next_token = re.compile(rf"\s*(?:{token})?")
        self._unit = re.compile(rf"{token}|<[^<>\s]+>|\s+|\w+|.")

    def follow(self, expected: str, text: str, at: int) -> tuple[int, str]:
        """Match `expected` against `text` from `at` on. Return the place reached, and what is left.

        It never stops inside a token or a word, and passes over differences in white space.
        """
        if text.startswith(expected, at):
            return at + len(expected), ""
        for unit in self._unit.finditer(expected):
            if unit[0].isspace():
                for letter in unit[0]:
                    at += text.startswith(letter, at)
                continue
            ahead = at
            while text[ahead : ahead + 1].isspace():
                ahead += 1
            if not text.startswith(unit[0], ahead):
                return at, expected[unit.start() :]
            at = ahead + len(unit[0])
        return at, ""

    def has_words(self, text: str) -> bool:
        return any(map(_WORD.fullmatch, self._unit.findall(text)))

    def past_next_token(self, text: str, at: int) -> int:
        """Move past any white space, and past a token if one comes next."""
        found = self._next_token.match(text, at)
        return found.end() if found else at

    def past_closing(self, text: str, at: int) -> int:
        """Find the end of a turn whose content ends at `at`."""
        closing, eos = self.closing, self.template.variables.get("eos_token")
        if closing:
            at, rest = self.follow(closing, text, at)
            if not rest:
                return at
        elif isinstance(eos, str) and eos and text.endswith(eos, 0, at):
            return at
        return self.past_next_token(text, at)

    def closes_at(self, text: str, at: int) -> bool:
        return bool(self.closing) and not self.follow(self.closing, text, at)[1]

    def closes_soon(self, text: str, at: int) -> bool:
        """Whether the turn is still open at `at`, with nothing but tokens before its closing."""
        found = -1 if text.endswith(self.closing, 0, at) else text.find(self.closing, at)
        return found >= 0 and not self.has_words(text[at:found])

    def past_last_turn(self, last: str, text: str, at: int) -> tuple[int, str]:
        """Like `follow`, where `last` ends a chat. The token that ends the turn is taken in."""
        at, rest = self.follow(last.rstrip().removesuffix(self._ending.epilogue).rstrip(), text, at)
        return self.past_next_token(text, at) if rest or self._ending.open else at, rest

    @property
    def closing(self) -> str:
        return self._ending.closing

    @cached_property
    def _ending(self) -> "_Ending":
        """Learn how the template ends a reply, from a chat that ends there and one that goes on."""
        say, attempt = self.template.saying, self.template.attempt
        chat = [say("user", "1357"), say("assistant", "2468"), say("user", "3579")]
        last, inner = (attempt(chat[:turns]).partition("2468")[2] for turns in (2, 3))
        rest = self.follow(last, inner or last, 0)[1]
        units = self._unit.findall(last.removesuffix(rest))
        if rest:  # It may end every chat with a prompt, which starts as the user's turn does.
            prompt = attempt(chat[:1], prompt=True).partition("1357")[2]
            opening = self._unit.findall(prompt.strip())[1:]
            while len(units) > 1 and (units[-1].isspace() or units[-1] in opening):
                units.pop()
        closing = "".join(units).rstrip()
        return _Ending(closing, last[len(closing) :].strip() if closing else "", not last.strip())


class _Ending(NamedTuple):
    closing: str
    """What follows a reply's content, whether or not the chat goes on."""
    epilogue: str
    """What follows that at the end of a chat."""
    open: bool
    """Whether nothing ends the last reply. As in GLM, the next role's token then ends a turn."""


class MarkedChat:
    """A chat's text, with the place of each message in it."""

    def __init__(self, syntax: TurnSyntax, messages: list[Message], tools: Any, text: str) -> None:
        self._syntax, self._given, self._tools, self._text = syntax, messages, tools, text
        self._turns = [n for n, message in enumerate(messages) if message["role"] == "assistant"]
        self._sign = "~^"  # In ASCII, since a template may escape anything else.
        while self._sign in text:
            self._sign += "^"
        self._pattern = re.compile(rf"{re.escape(self._sign)}(\d+)\.(\d+)~")
        self._after_user: dict[str, str] = {}
        self._marks: set[Mark] = set()
        self._messages, self._places = messages, dict[Mark, int]()
        self._add([mark for turn, each in enumerate(messages) for mark in _marks_of(turn, each)])

    def replies(self) -> list[ReplySpan]:
        spans: list[ReplySpan] = []
        for turn in self._turns:
            for start, end in self._reply(turn):
                if end < start or any(start < place <= end for place, _ in self._others):
                    raise _not_found(turn)
                spans.append(ReplySpan(turn, start, end))
        return spans

    def holds_a_result(self, start: int, end: int) -> bool:
        return any(role == "tool" and start < place <= end for place, role in self._others)

    @cached_property
    def _others(self) -> list[tuple[int, str]]:
        """For each message that is not the assistant's, where its text ends, and its role."""
        roles = [message["role"] for message in self._given]
        return [
            (place, roles[turn])
            for (turn, _), place in self._places.items()
            if roles[turn] != "assistant" and _last_text(self._given[turn]).strip()
        ]

    def _add(self, marks: list[Mark]) -> None:
        """Add those of the marks that change nothing else in the text. Bisection finds them."""
        chosen = self._marks.union(marks)
        messages = [self._marked(turn, each, chosen) for turn, each in enumerate(self._given)]
        rendered = self._rendered(messages)
        if rendered and rendered[0] == self._text:
            self._marks, self._messages, self._places = chosen, messages, rendered[1]
        elif half := len(marks) // 2:
            self._add(marks[:half])
            self._add(marks[half:])

    def _marked(self, turn: int, message: Message, marks: set[Mark]) -> Message:
        def sign(where: int) -> str:
            return f"{self._sign}{turn}.{where}~" if (turn, where) in marks else ""

        marked, content = dict(message), message.get("content")
        if isinstance(content, str):
            marked["content"] = _between(sign(_START), content, sign(_END))
        elif texts := _text_parts(content):
            parts = marked["content"] = [dict(part) for part in marked["content"]]
            parts[texts[0]]["text"] = _between(sign(_START), parts[texts[0]]["text"], "")
            parts[texts[-1]]["text"] = _between("", parts[texts[-1]]["text"], sign(_END))
        if message.get("tool_calls"):
            marked["tool_calls"] = [
                with_function(call, name=function_of(call)["name"] + sign(at)) if sign(at) else call
                for at, call in enumerate(message["tool_calls"], _CALL)
            ]
        return marked

    def _rendered(
        self, messages: list[Message], *, prompt: bool = False
    ) -> tuple[str, dict[Mark, int]] | None:
        """Return the text without its marks, and where each came first. None if rendering fails."""
        try:
            marked = self._syntax.template.render(messages, self._tools, prompt=prompt)
        except Exception:  # A template may raise anything.
            return None
        parts, at = self._pattern.split(marked), 0
        places: dict[Mark, int] = {}
        for before, turn, where in zip(parts[::3], parts[1::3], parts[2::3], strict=False):
            at += len(before)
            places.setdefault((int(turn), int(where)), at)
        return "".join(parts[::3]), places

    def _reply(self, turn: int) -> list[tuple[int, int]]:
        """Find a reply's stretch, or two if the results of its calls come before its content."""
        syntax, text, places = self._syntax, self._text, self._places
        first, last = places.get((turn, _START)), places.get((turn, _END))
        calls = [mark for mark in _marks_of(turn, self._given[turn]) if mark[1] >= _CALL]
        call = max(filter(places.__contains__, calls), key=places.__getitem__, default=None)
        if first is not None and not self._follows_a_user(turn):
            start = self._start_of_greeting(turn, first)
        else:
            start = min(self._start(turn), len(text) if first is None else first)
        if call is None:
            if last is not None:
                return [(start, syntax.past_closing(text, last))]
            return [(start, self._end_without_marks(turn, start))]

        opening = self._turns[0]
        end, rest = self._past_calls(call, opening if self._follows_a_user(opening) else turn)
        if syntax.closes_soon(text, end):  # What closes its calls depends on the turns before.
            end, rest = self._past_calls(call, turn)
        if last is None or last < places[call]:
            if syntax.has_words(rest):
                raise _not_found(turn)
            return [(start, end)]
        if end >= last:
            return [(start, syntax.past_closing(text, last))]
        if first is None:
            raise _not_found(turn)
        return [(start, end), (first, syntax.past_closing(text, last))]

    def _past_calls(self, call: Mark, earlier: int) -> tuple[int, str]:
        """Find where a message's calls end, by rendering it after the `earlier` first messages."""
        turn = call[0]
        alone = {k: v for k, v in self._messages[turn].items() if k != "tool_responses"}
        part = self._rendered([*self._messages[:earlier], alone])
        if part is None or call not in part[1]:
            raise _not_found(turn)
        return self._syntax.past_last_turn(part[0][part[1][call] :], self._text, self._places[call])

    def _follows_a_user(self, turn: int) -> bool:
        return any(message["role"] == "user" for message in self._given[:turn])

    def _start_of_greeting(self, turn: int, content: int) -> int:
        """Find the start of a reply that no user's message comes before.

        Some templates refuse a chat without a user. The prompt that follows a user then stands in.
        """
        with suppress(ValueError):
            return min(self._start(turn), content)
        template = self._syntax.template
        asked = [template.saying("user", "q")]
        prompt = template.attempt(asked, prompt=True).removeprefix(template.attempt(asked))
        at = self._text.rfind(prompt.strip().partition("\n")[0], 0, content)
        return content if at < 0 else min(self._syntax.follow(prompt, self._text, at)[0], content)

    def _start(self, turn: int) -> int:
        """Find where the generation prompt for a turn ends, which is where its reply starts."""
        before = (turn - 1, _END)
        trailing = None
        if before in self._places and self._given[turn - 1]["role"] == "user":
            said = _last_text(self._given[turn - 1])
            trailing = said[len(said.rstrip()) :] if said else None
        if trailing in self._after_user:  # It saves a rendering for each turn.
            at, prompt = self._places[before], self._after_user[trailing]
        else:
            at, prompt = self._prompt(turn)
            if trailing is not None and at == self._places[before]:
                self._after_user[trailing] = prompt
        start, rest = self._syntax.follow(prompt, self._text, at)
        if at != self._places.get(before) and self._syntax.has_words(rest):
            # The message before has no mark, so the rest may be of it and not of the prompt alone.
            at, so_far = self._prompt(turn, generation=False)
            if self._syntax.has_words(self._syntax.follow(so_far, self._text, at)[1]):
                raise _not_found(turn)
        return start

    def _prompt(self, turn: int, *, generation: bool = True) -> tuple[int, str]:
        """Return a place before a turn, and how the prompt for that turn goes on from there."""
        messages = self._messages[:turn]
        previous = max((each for each in self._turns if each < turn), default=0)
        if any(previous <= marked < turn for marked, _ in self._places):
            # With the turns between, the work would grow with the square of their number.
            messages[self._turns[0] : previous] = []
        template, part = self._syntax.template, None
        if messages and "add_generation_prompt" in template.source:
            part = self._rendered(messages, prompt=generation)
        if part is None:  # Then the prompt is what comes before any reply.
            reply = template.saying("assistant", f"{self._sign}{turn}.{_START}~")
            part = self._rendered([*messages, reply])
            if part is None or (turn, _START) not in part[1]:
                raise _not_found(turn)
            part = part[0][: part[1].pop((turn, _START))], part[1]
        return self._from_last_mark(*part)

    def _from_last_mark(self, part: str, places: Mapping[Mark, int]) -> tuple[int, str]:
        """Find the last mark of a partial chat in the whole text. Also return what follows it."""
        shared = [mark for mark in places if mark in self._places]
        if not shared:
            return 0, part
        return self._places[shared[-1]], part[places[shared[-1]] :]

    def _end_without_marks(self, turn: int, start: int) -> int:
        """Find the end of a reply that has no marks: it is empty, or the template rewrites it."""
        if self._syntax.closes_at(self._text, start):
            return self._syntax.past_closing(self._text, start)
        part = self._rendered(self._messages[: turn + 1])
        if part is None:
            raise _not_found(turn)
        at, last = self._from_last_mark(*part)
        end, rest = self._syntax.past_last_turn(last, self._text, at)
        if self._syntax.has_words(rest) or (end <= start and _last_text(self._given[turn]).strip()):
            raise _not_found(turn)
        return max(start, end)


def _marks_of(turn: int, message: Message) -> list[Mark]:
    if message["role"] != "assistant":
        return [] if message["role"] == "system" else [(turn, _END)]
    calls = [
        (turn, at)
        for at, call in enumerate(message.get("tool_calls") or (), _CALL)
        if isinstance(function_of(call).get("name"), str)
    ]
    # Templates ask whether a call comes with content, so a mark must not make some.
    silent = calls and not _last_text(message).strip()
    return calls if silent else [(turn, _START), (turn, _END), *calls]


def _text_parts(content: Any) -> list[int]:
    parts = enumerate(content if is_parts(content) else ())
    return [number for number, part in parts if isinstance(part.get("text"), str)]


def _last_text(message: Message) -> str:
    """The text that the message's content ends with."""
    content = message.get("content")
    if content and is_parts(content):
        content = content[-1].get("text")
    return content if isinstance(content, str) else ""


def _between(first: str, text: str, last: str) -> str:
    """Put marks around the text, but inside its white space, which a template may trim."""
    start = len(text) - len(text.lstrip())
    end = max(start, len(text.rstrip()))
    return f"{text[:start]}{first}{text[start:end]}{last}{text[end:]}"


def _not_found(turn: int) -> ValueError:
    return ValueError(f"message {turn} cannot be found in its text. {_REMEDY}")
