"""Turns a row's cells into the texts to tokenize, each with the stretches that get loss."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from os.path import commonprefix
from typing import Any, NamedTuple

from feedline.errors import FeedlineWarning, MissingExtraError
from feedline.text.backends import Tokenizer
from feedline.text.chat import Chat
from feedline.text.messages import (
    Message,
    holds_messages,
    is_chat,
    is_sharegpt,
    messages_of,
    parsed_chat,
    tools_of,
)


class TextExample(NamedTuple):
    text: str
    cuts: Sequence[int] = ()
    """Where loss starts and ends in the text, in turn."""
    is_chat: bool = False


class BadCell(Exception):
    """A cell is at fault, so `on_error` applies."""


class NoTemplate(Exception):
    """A row holds a chat, but there is no template. `on_error` does not apply to that."""


class Aliases:
    """Other names for the special tokens, which no text has by chance.

    To a tokenizer that knows only the aliases, a token's own name is plain text. But a template
    writes that name and means the token. So names and aliases are swapped in the template's input,
    and swapped again in its output: only what the template itself wrote ends up as an alias.
    """

    def __init__(self, tokenizer: Tokenizer) -> None:
        key = hashlib.sha256(tokenizer.source.encode()).hexdigest()[:16]
        self.of = {token: f"<{key}:{number}>" for number, token in enumerate(tokenizer.special)}
        self._swapped = self.of | {alias: token for token, alias in self.of.items()}
        names = sorted(self.of, key=len, reverse=True)
        self._pattern = re.compile("|".join([rf"<{key}:\d+>", *map(re.escape, names)]))

    def swap(self, value: Any) -> Any:
        """Exchange names and aliases in every string within the value."""
        if isinstance(value, str):
            return self._pattern.sub(lambda found: self._swapped.get(found[0], found[0]), value)
        if isinstance(value, dict):
            return {self.swap(key): self.swap(item) for key, item in value.items()}
        return list(map(self.swap, value)) if isinstance(value, list) else value


@dataclass(frozen=True)
class ExampleReader:
    """Reads the cells of a row as `tokenize`'s arguments say."""

    columns: Sequence[str]
    """The column of texts, or the two columns of a preference pair."""
    prompt: str | None
    system: str | None
    tools: str | None
    loss_on: str | None
    labelled: bool
    chat: Chat | None
    always_chat: bool
    """Whether a prompt and a completion that are strings become two messages."""
    aliases: Aliases | None

    def read(self, row: Mapping[str, Any]) -> list[TextExample]:
        """Return one example for each of `columns`."""
        cells = [self._cell(row, name) for name in self.columns]
        prompt = None if self.prompt is None else self._cell(row, self.prompt)
        strings = all(isinstance(cell, str) for cell in cells) and not isinstance(prompt, list)
        if strings and (prompt is None or not self.always_chat):
            examples = self._of_strings(cells, prompt)
        else:
            examples = self._of_chats(cells, prompt, row)
        for name, example in zip(self.columns, examples, strict=True):
            try:
                example.text.encode()
            except UnicodeEncodeError:
                raise BadCell(
                    f"column {name!r} holds half of a surrogate pair, which is not text"
                ) from None
        return examples

    def _cell(self, row: Mapping[str, Any], name: str) -> str | list[Message]:
        cell = row[name]
        if isinstance(cell, Mapping) and self.prompt is not None:
            cell = [cell]
        whole_chat = self.prompt is None and self.loss_on is not None
        if whole_chat or (self.labelled and holds_messages(cell)):
            cell = parsed_chat(cell)
        if isinstance(cell, str) and not whole_chat:
            return cell
        if not is_chat(cell):
            wanted = "chat messages, as loss_on is set" if whole_chat else "text or chat messages"
            raise BadCell(f"column {name!r} must hold {wanted}, but here it holds {cell!r:.60}")
        try:
            return messages_of(cell)
        except (TypeError, ValueError) as error:
            raise BadCell(f"column {name!r} holds a faulty chat: {error}") from error

    def _of_strings(self, texts: list[Any], prompt: Any) -> list[TextExample]:
        if not self.labelled:
            return [TextExample(text) for text in texts]
        start = len(commonprefix(texts) if prompt is None else prompt)  # noqa: RUF071
        texts = [(prompt or "") + text for text in texts]
        return [
            TextExample(text, (start, len(text)) if start < len(text) else ()) for text in texts
        ]

    def _of_chats(self, cells: list[Any], prompt: Any, row: Mapping[str, Any]) -> list[TextExample]:
        if prompt is None and any(isinstance(cell, str) for cell in cells):
            raise BadCell("one column of the pair holds text, and the other chat messages")
        given = [] if prompt is None else _as_messages("user", prompt)
        chats = [_as_messages("assistant", cell) for cell in cells]
        # Some data sets have a prompt, and repeat it in each completion.
        whole = prompt is None or all(_repeats(prompt, chat) for chat in chats)
        if not whole:
            chats, first = [given + chat for chat in chats], len(given)
        elif len(chats) > 1:
            first = _shared_turns(chats)
        elif chats[0][: len(given)] == given:
            first = len(given)
        else:
            first = max(_replies(chats[0]), default=0)
        return [
            self._rendered(name, chat, first, row)
            for name, chat in zip(self.columns, chats, strict=True)
        ]

    def _rendered(
        self, name: str, messages: list[Message], first: int, row: Mapping[str, Any]
    ) -> TextExample:
        """Render a chat in which replies get loss from the message number `first` on."""
        if self.chat is None:
            raise NoTemplate(f"column {name!r} holds chat messages")
        if self.system and (system := row[self.system]) and messages[0]["role"] != "system":
            if not isinstance(system, str):
                raise BadCell(f"column {self.system!r} must hold text, not {system!r:.60}")
            messages, first = _as_messages("system", system) + messages, first + 1
        tools = None
        if self.tools:
            bare = any(is_sharegpt(row[each]) for each in (name, self.prompt) if each)
            try:
                tools = tools_of(row[self.tools], bare=bare)
            except (TypeError, ValueError) as error:
                raise BadCell(f"column {self.tools!r} holds no tool schemas: {error}") from error
        if self.aliases:
            messages, tools = self.aliases.swap([messages, tools])
        try:
            text, cuts = self.chat.render(messages, tools, self._skipped(messages, first))
        except (MissingExtraError, FeedlineWarning):
            raise
        except Exception as error:
            reason = f"column {name!r} holds a chat that the template fails on: {error}"
            raise BadCell(reason) from error
        if self.aliases:
            parts = [self.aliases.swap(text[a:b]) for a, b in pairwise([0, *cuts, len(text)])]
            text, cuts = "".join(parts), list(accumulate(map(len, parts[:-1])))
        return TextExample(text, cuts, is_chat=True)

    def _skipped(self, messages: list[Message], first: int) -> set[int] | None:
        """List the turns whose replies get no loss, or return None if there are no labels."""
        if not self.labelled:
            return None
        replies = _replies(messages)
        if self.loss_on == "last":
            first = max([first, *replies])
        return {turn for turn in replies if turn < first or messages[turn].get("weight") == 0}


def _as_messages(role: str, cell: str | list[Message]) -> list[Message]:
    return [{"role": role, "content": cell}] if isinstance(cell, str) else cell


def _replies(messages: list[Message]) -> list[int]:
    return [turn for turn, message in enumerate(messages) if message["role"] == "assistant"]


def _repeats(prompt: str | list[Message], completion: list[Message]) -> bool:
    """Whether the completion is a whole chat, which has the prompt in it already."""
    if isinstance(prompt, str):
        return completion[0]["role"] in ("system", "user")
    return completion[: len(prompt)] == prompt


def _shared_turns(chats: list[list[Message]]) -> int:
    """Count the messages that both chats start with. Each keeps a reply, even if they are equal."""
    pairs = enumerate(zip(*chats, strict=False))
    differing = [turn for turn, (one, other) in pairs if one != other]
    return min(*differing[:1], *(max(_replies(chat), default=0) for chat in chats))
