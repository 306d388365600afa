"""`tokenize`: a column of text, or of chat messages, becomes a column of token ids."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feedline.data import column
from feedline.data.block import Block
from feedline.data.schema import ColumnNames
from feedline.data.transform import Identity, Outcome, Transform
from feedline.errors import (
    ArgumentError,
    MissingExtraError,
    check_choice,
    check_columns,
    check_int,
)
from feedline.order.indices import inverse, ramps
from feedline.text.backends import ByteTokenizer, PretrainedTokenizer, Tokenizer, Tokens
from feedline.text.chat import Chat, RenderedChat, in_replies, to_json_types
from feedline.text.definition import TokenizerDefinition, find_definition
from feedline.text.pack import IGNORED

_BYTES = TokenizerDefinition("bytes", "", None, None, {}, {})


class Tokenize(Transform):
    name = "tokenize"
    tokenizer: Tokenizer

    def __init__(
        self,
        tokenizer: Any,
        text: str,
        into: str,
        eos: bool | int | str | None,
        max_length: int | None,
        loss_on: str | None = None,
        chat_template: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
        tools: str | None = None,
    ) -> None:
        self._text, self._into, self._tools = text, into, tools
        self._labels = [] if loss_on is None else ["labels"]
        read = [text] if tools is None else [text, tools]
        check_columns(self.name, [*read, into], None)
        _check_chat_options(into, loss_on, chat_template, template_variables)
        self.reads, self.writes = frozenset(read), frozenset([*read, into, *self._labels])

        for_chat = any(x is not None for x in (loss_on, chat_template, template_variables, tools))
        if isinstance(tokenizer, str) and tokenizer == "bytes":
            definition, self.tokenizer = _BYTES, ByteTokenizer()
        else:
            likely = chat_template is None and (for_chat or text != "text")
            definition = find_definition(tokenizer, chat=likely)
            self.tokenizer = PretrainedTokenizer(definition)
        templates = definition.templates if chat_template is None else {"default": chat_template}
        variables = {**definition.special, **(template_variables or {})}
        self._chat = None
        if "default" in templates:
            self._chat = Chat(templates, variables, self.tokenizer.added)
        if for_chat:
            if self._chat is None:
                raise ArgumentError(f"tokenize: {self._no_template()}.")
            self._chat.check()

        self._suffix = list(self.tokenizer.suffix)
        if (end := _eos_id(self.tokenizer, eos)) is not None and self._suffix[-1:] != [end]:
            self._suffix.append(end)
        # A template ends a chat in its own way, so only an explicit `eos` adds to that.
        self._chat_suffix = [] if eos is None or end is None else [end]
        if max_length is not None:
            special = len(self.tokenizer.prefix) + len(self._suffix)
            max_length = check_int("max_length", max_length, least=special + 1)
        self._max_length = max_length
        self._arguments = {
            "tokenizer": definition.json,
            "column": text,
            "into": into,
            "eos": {"text": self._suffix, "chat": self._chat_suffix},
            "max_length": max_length,
            "loss_on": loss_on,
            "chat_template": self._chat and templates,
            "template_variables": self._chat and to_json_types(variables),
            "tools": tools,
        }

    def identity(self) -> Identity:
        tokenizer = self.tokenizer
        found = {
            "name": tokenizer.name,
            "prefix": tokenizer.prefix,
            "suffix": tokenizer.suffix,
            "added": tokenizer.added,
            "eos": tokenizer.eos,
            "pad": tokenizer.pad,
            "fallback_reason": tokenizer.fallback_reason,
        }
        return Identity("tokenize", self._arguments, None, {"found": found})

    def describe(self) -> str:
        return f"tokenize({self.tokenizer.name}; back end: {self.tokenizer.backend()})"

    def columns(self, known: ColumnNames) -> ColumnNames:
        return known and tuple(self._names(known))

    def token_columns(self, before: Mapping[str, int]) -> Mapping[str, int]:
        return {**before, self._into: self.tokenizer.pad}

    def apply(self, block: Block) -> Outcome:
        values = block.select([self._text]).columns[self._text]
        events: Counter[str] = Counter()
        if not self._labels and _all_text(values):
            made = [self._of_texts(values, events)]
        else:
            tools = [None] * len(block)
            if self._tools is not None:
                tools = column.cells(block.select([self._tools]).columns[self._tools])
            read: list[str | RenderedChat] = []
            for row, cell in enumerate(column.cells(values)):
                try:
                    read.append(self._read(cell, tools[row]))
                except _BadCell as problem:
                    reason = f"column {self._text!r} {problem}"
                    return self.stop_at(block, row, reason, problem.__cause__)
            made = self._of_either(read, events)
        kept = block.renamed({**dict.fromkeys(self.writes or ()), self._text: self._into})
        columns = kept.columns_with(dict(zip([self._into, *self._labels], made, strict=True)))
        return Outcome(Block(columns, block.origins), events=events)

    def _names(self, before: Sequence[str]) -> list[str]:
        """The ids take the place of the text."""
        kept = [name for name in before if name == self._text or name not in (self.writes or ())]
        renamed = [self._into if name == self._text else name for name in kept]
        return list(dict.fromkeys([*renamed, self._into, *self._labels]))

    def _no_template(self) -> str:
        return f"{self.tokenizer.name} has no chat template. Pass one as chat_template"

    def _read(self, cell: Any, tools: Any) -> str | RenderedChat:
        if isinstance(cell, str) and not self._labels:
            return _checked(cell)
        if not isinstance(cell, list | tuple) or not cell or not isinstance(cell[0], Mapping):
            wanted = "chat messages, as loss_on is set" if self._labels else "text or chat messages"
            raise _BadCell(
                f"must hold {wanted}, but here it holds {cell!r:.60}. Drop such rows with filter"
            )
        if self._chat is None:
            raise _BadCell(f"holds chat messages, but {self._no_template()}")
        try:
            chat = self._chat.render(cell, tools, replies=bool(self._labels))
        except MissingExtraError:
            raise
        except Exception as error:
            raise _BadCell(f"holds a chat that the template fails on: {error}") from error
        _checked(chat.text)
        return chat

    def _of_either(self, cells: list[str | RenderedChat], events: Counter[str]) -> list[pa.Array]:
        texts = [cell for cell in cells if isinstance(cell, str)]
        chats = [cell for cell in cells if not isinstance(cell, str)]
        if not texts:
            return self._of_chats(chats, events)
        ids = self._of_texts(pa.array(texts, pa.large_string()), events)
        if not chats:
            return [ids]
        order = np.argsort([not isinstance(cell, str) for cell in cells], kind="stable")
        return [pa.concat_arrays([ids, *self._of_chats(chats, events)]).take(inverse(order))]

    def _of_texts(self, texts: pa.Array, events: Counter[str]) -> pa.Array:
        tokens = self.tokenizer.encode(texts.cast(pa.large_string()))
        return self._finished(tokens, self.tokenizer.prefix, self._suffix, events)

    def _of_chats(self, chats: list[RenderedChat], events: Counter[str]) -> list[pa.Array]:
        tokens = self.tokenizer.encode(pa.array([chat.text for chat in chats], pa.large_string()))
        ids = self._finished(tokens, (), self._chat_suffix, events)
        if not self._labels:
            return [ids]
        learnt = np.where(in_replies(self.tokenizer, chats, tokens), tokens.ids, np.int32(IGNORED))
        labels = self._finished(Tokens(learnt, tokens.lengths), (), self._chat_suffix, Counter())
        so_far = np.append(0, np.cumsum(labels.values.to_numpy() != IGNORED))
        events["without a reply"] += int((np.diff(so_far[labels.offsets.to_numpy()]) == 0).sum())
        return [ids, labels]

    def _finished(
        self, tokens: Tokens, prefix: Sequence[int], suffix: Sequence[int], events: Counter[str]
    ) -> pa.Array:
        if self._max_length is not None:
            room = self._max_length - len(prefix) - len(suffix)
            if long := int((tokens.lengths > room).sum()):
                events["truncated"] += long
                kept = ramps(tokens.lengths) < room
                tokens = Tokens(tokens.ids[kept], np.minimum(tokens.lengths, room))
        return _wrapped(tokens, prefix, suffix)


class _BadCell(Exception):
    """Its text goes on from the name of the column."""


def _check_chat_options(into: str, loss_on: Any, template: Any, variables: Any) -> None:
    if loss_on is not None:
        check_choice("loss_on", loss_on, ("assistant",))
        if into == "labels":
            raise ArgumentError('into is "labels", but loss_on writes that column. Choose another.')
    if template is not None and (not isinstance(template, str) or "{" not in template):
        raise ArgumentError(
            f"chat_template must be the text of a Jinja template, but it is {template!r:.60}."
        )
    if variables is not None and not isinstance(variables, Mapping):
        raise ArgumentError(f"template_variables must be a dict, but it is {variables!r:.60}.")


def _eos_id(tokenizer: Tokenizer, eos: bool | int | str | None) -> int | None:
    if eos is None or eos is False:
        return None if eos is False else tokenizer.eos
    if eos is True or isinstance(eos, str):
        found = tokenizer.eos if eos is True else tokenizer.token_id(eos)
        if found is None:
            raise ArgumentError(
                f"eos is {eos!r}, but {tokenizer.name} has no such token. Give its text or id."
            )
        return found
    return check_int("eos", eos, least=0)


def _all_text(values: column.Column) -> bool:
    return isinstance(values, pa.Array) and not values.null_count and column.is_text(values.type)


def _checked(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise _BadCell(
            "holds half of a surrogate pair, which is not text. Drop such rows with filter"
        ) from None
    return text


def _wrapped(tokens: Tokens, prefix: Sequence[int], suffix: Sequence[int]) -> pa.Array:
    """A list of ids for each document, between the special tokens."""
    edges, ids = tokens.edges(), np.ascontiguousarray(tokens.ids)
    if prefix or suffix:
        # As binary strings, each document is one copy. NumPy would go token by token.
        kind, buffers = pa.large_binary(), [None, *map(pa.py_buffer, (edges * ids.itemsize, ids))]
        before, after, between = (
            pa.scalar(np.array(special, np.int32).tobytes(), kind)
            for special in (prefix, suffix, ())
        )
        bodies = pa.Array.from_buffers(kind, len(tokens.lengths), buffers)
        joined = pc.binary_join_element_wise(before, bodies, after, between)
        edges = edges + np.arange(len(edges)) * (len(prefix) + len(suffix))
        ids = np.frombuffer(joined.buffers()[2], np.int32, edges[-1])
    return pa.LargeListArray.from_arrays(edges, ids)
