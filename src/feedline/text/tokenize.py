"""`tokenize`: columns of text, or of chat messages, become columns of token ids."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from feedline.data import column
from feedline.data.block import Block
from feedline.data.packed import IGNORED
from feedline.data.schema import UNKNOWN, ColumnNames, Schema
from feedline.data.transform import ErrorPolicy, Identity, OnError, Outcome, RowError, Transform
from feedline.errors import ArgumentError, check_choice, check_columns, check_int, warn
from feedline.ops.columns import Rename
from feedline.plan.apply import apply
from feedline.plan.logical import Op, UnaryOp
from feedline.text.backends import Tokenizer
from feedline.text.chat import Chat
from feedline.text.encoding import SpecialTokens, TextEncoder
from feedline.text.examples import Aliases, BadCell, ExampleReader, NoTemplate, TextExample
from feedline.text.load import load_with_definition
from feedline.text.messages import stored_cells, to_json_types

_REMEDY = 'Pass on_error="skip" to leave such rows out.'
_ADDED = ("prompt", "system", "bos", "split_special_tokens", "on_error", "max_errors")
"""The options that stay out of a fingerprint while they have their defaults."""


@dataclass(frozen=True, kw_only=True)
class TokenizeOptions:
    """The arguments of `Pipeline.tokenize`."""

    column: str | Sequence[str]
    into: str | Sequence[str]
    eos: bool | int | str | None
    max_length: int | None
    loss_on: str | None
    chat_template: str | None
    template_variables: Mapping[str, Any] | None
    tools: str | None
    prompt: str | None = None
    system: str | None = None
    bos: bool | int | str | None = None
    split_special_tokens: bool = False
    on_error: OnError = "raise"
    max_errors: int | None = None

    def __post_init__(self) -> None:
        check_columns("tokenize", self.reads, None)
        check_columns("tokenize", self.ids, None)
        if len(self.texts) not in (1, 2) or len(set(self.reads)) < len(self.reads):
            raise ArgumentError(
                "column must be one name or the two of a pair, and differ from prompt, system and "
                f"tools, but it is {self.column!r:.60}."
            )
        if len(self.ids) != len(self.texts) or len(set(self.ids)) < len(self.ids):
            raise ArgumentError(f"into must have a name for each column, not {self.into!r:.60}.")
        if self.loss_on is not None:
            check_choice("loss_on", self.loss_on, ("assistant", "last"))
        if self.labelled and "labels" in self.ids:
            cause = "loss_on" if self.loss_on else "prompt" if self.prompt else "a pair"
            raise ArgumentError(
                f'into is "labels", but {cause} writes that column. Choose another.'
            )
        template, variables = self.chat_template, self.template_variables
        if template is not None and (not isinstance(template, str) or "{" not in template):
            raise ArgumentError(
                f"chat_template must be the text of a Jinja template, but it is {template!r:.60}."
            )
        if variables is not None and not isinstance(variables, Mapping):
            raise ArgumentError(f"template_variables must be a dict, but it is {variables!r:.60}.")
        if not isinstance(split := self.split_special_tokens, bool):
            raise ArgumentError(f"split_special_tokens must be a bool, but it is {split!r:.60}.")

    @property
    def texts(self) -> list[str]:
        return _names(self.column)

    @property
    def ids(self) -> list[str]:
        if len(self.texts) > 1 and self.into == "input_ids":
            return [f"{name}_ids" for name in self.texts]
        return _names(self.into)

    @property
    def reads(self) -> list[str]:
        others = (self.prompt, self.system, self.tools)
        return [*self.texts, *(name for name in others if name is not None)]

    @property
    def labelled(self) -> bool:
        return self.loss_on is not None or self.prompt is not None or len(self.texts) > 1

    @property
    def for_chat(self) -> bool:
        chat = (self.loss_on, self.chat_template, self.template_variables, self.tools, self.system)
        return any(option is not None for option in chat)


def tokenize(op: Op, tokenizer: Any, options: TokenizeOptions) -> Op:
    labels = ["labels"] if options.labelled else []
    if len(options.ids) > 1:
        labels = list(map(_labels_of, options.ids))
    elif labels and (earlier := _unused_labels(op)) not in (None, *options.ids):
        # The two sides of a pair, one after the other. Each gets its own name for its labels.
        labels = [_labels_of(options.ids[0])]
        if earlier and earlier != "input_ids":
            op = apply(op, Rename({"labels": _labels_of(earlier)}, op.columns))
    return apply(op, Tokenize(tokenizer, options, labels))


def tokenize_steps(op: Op) -> list["Tokenize"]:
    return [step for each in op.walk() for step in each.transforms if isinstance(step, Tokenize)]


def _unused_labels(op: Op) -> str | None:
    """Name the ids for which an earlier `tokenize` wrote `labels` that no function has seen."""
    while isinstance(op, UnaryOp) and "labels" in op.properties.schema.tokens:
        for step in reversed(op.transforms):
            if isinstance(step, Tokenize) and step.labels:
                return step.ids[0] if step.labels == ["labels"] else None
            if step.calls_user:
                return None
        op = op.input
    return None


def _labels_of(ids: str) -> str:
    stem = ids.removesuffix("_ids").removesuffix("_input")
    return "labels" if ids == "input_ids" else f"{stem}_labels"


def _names(given: Any) -> list[str]:
    return list(given) if isinstance(given, list | tuple) else [given]


class Tokenize(Transform):
    name = "tokenize"

    def __init__(self, tokenizer: Any, options: TokenizeOptions, labels: list[str]) -> None:
        self._options, self.ids, self.labels = options, options.ids, labels
        self.reads = frozenset(options.reads)
        self.writes = self.reads | {*self.ids, *labels}
        allowed = ("raise", "skip", "mask")
        self.policy = ErrorPolicy.checked(options.on_error, options.max_errors, allowed, _REMEDY)
        self.one_to_one = options.on_error != "skip"

        template = options.chat_template
        may_chat = template is None and (options.for_chat or options.reads != ["text"])
        self.tokenizer, definition = load_with_definition(tokenizer, chat=may_chat)
        self._templates = dict(definition.templates) if template is None else {"default": template}
        self._variables = to_json_types(
            {**definition.special, **(options.template_variables or {})}
        )
        chat = None
        if "default" in self._templates:
            chat = Chat(self._templates, self._variables, self.tokenizer.added)
        if options.for_chat:
            if chat is None:
                raise ArgumentError(f"tokenize: {self._no_template()}.")
            chat.check()

        aliases, encoding = None, self.tokenizer
        if options.split_special_tokens if encoding.finds_special else chat is not None:
            aliases = Aliases(encoding)
            encoding = encoding.with_aliases(aliases.of)
        self._encoder = TextEncoder(encoding, *self._ends())
        self._reader = ExampleReader(
            options.texts,
            options.prompt,
            options.system,
            options.tools,
            options.loss_on,
            options.labelled,
            chat,
            options.for_chat,
            aliases,
        )
        if options.template_variables:  # They may hold objects that cannot be sent to a worker.
            self._options = replace(options, template_variables=self._variables)

    def _ends(self) -> tuple[SpecialTokens, SpecialTokens, int | None]:
        """Work out the special tokens around a text and around a chat, and check `max_length`."""
        options, tokenizer = self._options, self.tokenizer
        prefix, suffix = list(tokenizer.prefix), list(tokenizer.suffix)
        usual = tokenizer.prefix[0] if tokenizer.prefix else tokenizer.bos
        start = _special_id(tokenizer, "bos", options.bos, usual)
        if options.bos is not None:
            prefix = [] if start is None else [start, *prefix[1:]]
        end = _special_id(tokenizer, "eos", options.eos, tokenizer.eos)
        own_eos, self._guessed = options.eos is None or options.eos is True, False
        if end is not None and suffix[-1:] != [end]:
            suffix.append(end)
            self._guessed = own_eos and not tokenizer.eos_is_stated
        if own_eos and (options.eos or not options.for_chat) and (self._guessed or not suffix):
            outcome = f"{self._shown(suffix[-1])} is a guess" if suffix else "nothing is added"
            warn(
                f"tokenize: {tokenizer.name} does not say which token ends a document, so "
                f"{outcome}. Pass that token as eos, or eos=False for none."
            )
        # A template starts and ends a chat in its own way, so only explicit options add to that.
        around_chat = SpecialTokens(
            [] if options.bos is None or start is None else [start],
            [] if options.eos is None or end is None else [end],
        )
        longest = options.max_length
        if longest is not None:
            longest = check_int("max_length", longest, least=len(prefix) + len(suffix) + 1)
        return SpecialTokens(prefix, suffix), around_chat, longest

    def _shown(self, token: int) -> str:
        names = (name for name in self.tokenizer.added if self.tokenizer.token_id(name) == token)
        return next((f"{name} ({token})" for name in names), str(token))

    def identity(self) -> Identity:
        options, tokenizer, encoder = self._options, self.tokenizer, self._encoder
        chat = self._reader.chat
        arguments = {
            "tokenizer": tokenizer.source,
            "column": options.column,
            "into": options.into,
            "eos": {"text": encoder.around_text.suffix, "chat": encoder.around_chat.suffix},
            "max_length": encoder.max_length,
            "loss_on": options.loss_on,
            "chat_template": chat and self._templates,
            "template_variables": chat and self._variables,
            "tools": options.tools,
        }
        for name in _ADDED:
            if (value := getattr(options, name)) != getattr(TokenizeOptions, name):
                arguments[name] = value
        if self.labels not in ([], ["labels"]):
            arguments["labels"] = self.labels
        # A sentencepiece processor may add a BOS that its model's source does not show.
        if options.bos is not None or not tokenizer.finds_special:
            arguments["prefix"] = encoder.around_text.prefix
        if self._differs_from_first_release():
            arguments["revision"] = 2
        names = ("name", "prefix", "suffix", "added", "eos", "pad", "fallback_reason")
        found = {name: getattr(tokenizer, name) for name in names}
        return Identity("tokenize", arguments, None, {"found": found})

    def bind(self, schema: Schema, ordinal: int) -> None:
        super().bind(schema, ordinal)
        self._stored = schema.types.get(self._options.texts[0], UNKNOWN).arrow

    def _differs_from_first_release(self) -> bool:
        """Whether release 0.1.0 may have made other rows, so that its caches must not be found."""
        options, chat, stored = self._options, self._reader.chat, self._stored
        text = options.texts == ["text"] if pa.types.is_null(stored) else column.is_text(stored)
        if chat is None or (text and not options.for_chat):
            return self.tokenizer.misread
        weighted = options.labelled and "weight: " in str(stored)
        return self.tokenizer.misread or weighted or not chat.is_plain(labelled=options.labelled)

    def describe(self) -> str:
        return f"tokenize({self.tokenizer.name}; back end: {self._encoder.tokenizer.backend()})"

    def describe_eos(self) -> str:
        """This is kept out of `describe`, whose digest is in the checkpoints of tree training."""
        ends = self._encoder.around_text.suffix
        eos = self._shown(ends[-1]) + ", a guess" * self._guessed if ends else "none"
        if self._options.for_chat and not self._encoder.around_chat.suffix:
            eos = "as in the template"
        return f"The EOS of {self.tokenizer.name} is {eos}."

    def columns(self, known: ColumnNames) -> ColumnNames:
        """The ids take the place of the text."""
        if not known:
            return known
        places = self._new_names()
        kept = [new for name in known if (new := places.get(name, name)) is not None]
        return tuple(dict.fromkeys([*kept, *self.ids, *self.labels]))

    def _new_names(self) -> dict[str, str | None]:
        """The new name of each column that is read or overwritten, or None if it is dropped."""
        renamed = dict(zip(self._options.texts, self.ids, strict=True))
        return {**dict.fromkeys(self.writes or ()), **renamed}

    def token_columns(self, before: Mapping[str, int]) -> Mapping[str, int]:
        ids = {name: IGNORED if name == "labels" else self.tokenizer.pad for name in self.ids}
        return {**before, **ids, **dict.fromkeys(self.labels, IGNORED)}

    def apply(self, block: Block) -> Outcome:
        given = block.select(self._options.reads).columns
        events: Counter[str] = Counter()
        errors: list[RowError] = []
        parents = None
        if not self.labels and (texts := _as_texts(given[self._options.texts[0]])) is not None:
            made = {self.ids[0]: self._encoder.of_texts(texts, events)}
        else:
            rows = self._examples(block, given, errors)
            if errors:
                parents = np.array(list(rows), np.int64)
                block = block.take(parents)
            if not rows:
                return Outcome(Block({}, block.origins), parents, errors)
            sides = zip(*rows.values(), strict=True)
            arrays = [self._encoder.of_examples(side, bool(self.labels), events) for side in sides]
            ordered = [array for alike in zip(*arrays, strict=True) for array in alike]
            made = dict(zip([*self.ids, *self.labels], ordered, strict=True))
        columns = block.renamed(self._new_names()).columns_with(made)
        return Outcome(Block(columns, block.origins), parents, errors, events)

    def _examples(
        self, block: Block, given: Mapping[str, column.Column], errors: list[RowError]
    ) -> dict[int, list[TextExample]]:
        """Read the examples of each good row, by its number. Bad rows are added to `errors`."""
        rows = {}
        for row, cells in enumerate(zip(*map(stored_cells, given.values()), strict=True)):
            try:
                rows[row] = self._reader.read(dict(zip(given, cells, strict=True)))
            except NoTemplate as problem:
                error = self.row_error(block, row, f"{problem}, but {self._no_template()}")
                errors.append(replace(error, policy=ErrorPolicy()))
                break
            except BadCell as problem:
                errors.append(self.row_error(block, row, str(problem), problem.__cause__))
                if self.policy.on_error == "raise":
                    break
        return rows

    def _no_template(self) -> str:
        return f"{self.tokenizer.name} has no chat template. Pass one as chat_template"


def _special_id(
    tokenizer: Tokenizer, name: str, given: bool | int | str | None, usual: int | None
) -> int | None:
    """Find the id that the argument `bos` or `eos` stands for. None means no token."""
    if given is None or given is False:
        return None if given is False else usual
    if given is True or isinstance(given, str):
        found = usual if given is True else tokenizer.token_id(given)
        if found is None:
            raise ArgumentError(
                f"{name} is {given!r}, but {tokenizer.name} has no such token. Give its text or id."
            )
        return found
    return check_int(name, given, least=0)


def _as_texts(values: column.Column) -> pa.Array | None:
    """Return the column as an Arrow array, or None unless every cell is valid text."""
    if isinstance(values, list) and set(map(type, values)) == {str}:
        with suppress(UnicodeEncodeError):
            return pa.array(values, pa.large_string())
    sound = isinstance(values, pa.Array) and not values.null_count and column.is_text(values.type)
    return values if sound else None
