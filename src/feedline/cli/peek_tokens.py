"""Shows rows of ids as text for `peek`, document by document, and marks the tokens with loss."""

import codecs
from collections.abc import Iterator, Mapping, Sequence
from itertools import groupby, pairwise
from operator import itemgetter
from typing import Any

import numpy as np
from rich.text import Text

from feedline.cli.output import Output
from feedline.cli.token_columns import OTHER_TOKENS, Flags, TokenColumn, token_columns, token_lists
from feedline.data.block import Block
from feedline.data.packed import IGNORED
from feedline.data.schema import Schema
from feedline.order.indices import Indices
from feedline.preview.cells import escaped, plural
from feedline.preview.table import shown
from feedline.text.backends import Tokenizer

Decoded = dict[str, Any]
"""One column of one row, as `--json` has it."""

_OPEN, _CLOSE = "⟦⟧"
_LOSS_STYLE = "black on green"
_MARKS_SPELLED_OUT = str.maketrans({mark: ascii(mark)[1:-1] for mark in (_OPEN, _CLOSE)})
_IN_ASCII = str.maketrans(
    {_OPEN: "[[", _CLOSE: "]]", "│": "|", "┆": ":", "├": "+", "└": "+", "─": "-"}
)


class Detokenizer:
    """Decodes the columns of ids in blocks. A column that has no tokenizer is given as ids."""

    def __init__(self, schema: Schema, tokenizers: Mapping[str, Tokenizer], most: int) -> None:
        self._schema, self._tokenizers, self._most = schema, tokenizers, most

    def rows(self, blocks: Sequence[Block]) -> Iterator[dict[str, Decoded]]:
        schema = self._schema
        found = [
            [(each, each.shifts(schema.shifted)) for each in token_columns(lists, schema)]
            for lists in (token_lists(block, schema) for block in blocks)
        ]
        # A target may happen to equal its source, so one row does not tell.
        sources = {each.name for some in found for each, shifts in some if OTHER_TOKENS in shifts}
        for block, columns in zip(blocks, found, strict=True):
            for row in range(len(block)):
                decoded: dict[str, Decoded] = {}
                for tokens, shifts in columns:
                    shift = OTHER_TOKENS if tokens.name in sources else int(shifts[row])
                    decoded.update(self._row(tokens, row, shift) if tokens.ids.present[row] else ())
                yield decoded

    def _row(self, tokens: TokenColumn, row: int, shift: int) -> Iterator[tuple[str, Decoded]]:
        within = slice(*tokens.ids.edges[row : row + 2])
        ids, real = tokens.ids.values[within], ~tokens.padding[within]
        starts = None if tokens.starts is None else tokens.starts[within]
        tokenizer = self._tokenizers.get(tokens.name)
        if tokens.labels is None or not tokens.labels.present[row]:
            yield tokens.name, self._decoded(tokenizer, ids, real, None, starts)
            return
        labels = tokens.labels.values[slice(*tokens.labels.edges[row : row + 2])]
        labelled = labels != IGNORED
        if shift == OTHER_TOKENS:
            yield tokens.name, self._decoded(tokenizer, ids, real, None, starts)
            own = self._tokenizers.get(tokens.labels_name, tokenizer)
            every = labelled[labelled]
            yield tokens.labels_name, self._decoded(own, labels[labelled], every, every, None)
            return
        loss = np.insert(labelled, 0, False)[:-1] if shift else labelled
        # Loss on padding is a fault that should show.
        decoded = self._decoded(tokenizer, ids, real | loss, loss, starts)
        decoded |= {"loss_tokens": int(labelled.sum()), "shifted": bool(shift)}
        if shift and labelled[-1:].any():
            decoded["next"] = _spans(tokenizer, labels[-1:], labelled[-1:])[0]["text"]
        yield tokens.name, decoded

    def _decoded(
        self,
        tokenizer: Tokenizer | None,
        ids: Indices,
        real: Flags,
        loss: Flags | None,
        starts: Flags | None,
    ) -> Decoded:
        ids, has_loss = ids[real], (np.zeros_like(real) if loss is None else loss)[real]
        cuts = [] if starts is None else np.flatnonzero(starts[real]).tolist()
        parts = [slice(*each) for each in pairwise(sorted({0, *cuts, len(ids)}))]
        return {
            "tokenizer": tokenizer and tokenizer.name,
            "tokens": len(ids),
            "loss_tokens": None if loss is None else int(has_loss.sum()),
            "padding": len(real) - len(ids),
            "packed": starts is not None,
            "shifted": False,
            "next": None,
            "documents": [self._document(tokenizer, ids[part], has_loss[part]) for part in parts],
        }

    def _document(self, tokenizer: Tokenizer | None, ids: Indices, loss: Flags) -> dict[str, Any]:
        if len(ids) <= self._most:
            return {"tokens": len(ids), "spans": _spans(tokenizer, ids, loss)}
        # The end matters as much as the start: it has the last reply, and the end token.
        head, tail = self._most // 2, len(ids) - (self._most + 1) // 2
        gap = {"omitted": tail - head, "loss_tokens": int(loss[head:tail].sum())}
        first, last = (_spans(tokenizer, ids[at], loss[at]) for at in (np.s_[:head], np.s_[tail:]))
        return {"tokens": len(ids), "spans": [*first, gap, *last]}


def _spans(tokenizer: Tokenizer | None, ids: Indices, loss: Flags) -> list[dict[str, Any]]:
    """Split the text of the ids into runs with loss and runs without."""
    if tokenizer is None:
        texts: Iterator[tuple[str, bool]] = zip(map(str, ids.tolist()), loss.tolist(), strict=True)
    else:
        texts = _characters(tokenizer.pieces(ids.tolist()), loss.tolist())
    between = " " * (tokenizer is None)
    return [
        {"text": between.join(text for text, _ in run), "loss": has_loss}
        for has_loss, run in groupby(texts, itemgetter(1))
    ]


def _characters(pieces: Sequence[bytes], loss: Sequence[bool]) -> Iterator[tuple[str, bool]]:
    """Decode the pieces. A character that several tokens spell has loss if any of them has."""
    decoder, pending = codecs.getincrementaldecoder("utf-8")("backslashreplace"), False
    for piece, has_loss in zip(pieces, loss, strict=True):
        for byte in piece:
            pending |= has_loss
            if text := decoder.decode(bytes([byte])):
                yield text, pending
                pending = has_loss and bool(decoder.getstate()[0])
    if text := decoder.decode(b"", final=True):
        yield text, pending


def print_decoded(output: Output, rows: Sequence[Mapping[str, Decoded]]) -> None:
    for line in _lines(rows):
        if output.results.options.ascii_only:
            plain = line.plain.translate(_IN_ASCII)
            line = Text(plain.encode("ascii", "backslashreplace").decode())
        output.results.print(line, soft_wrap=True)


def _lines(rows: Sequence[Mapping[str, Decoded]]) -> Iterator[Text]:
    columns = [each for row in rows for each in row.values()]
    if any(each["loss_tokens"] is not None for each in columns):
        yield _marked("Marked tokens", True) + " get loss."
    else:
        yield Text("The rows have no labels, so the trainer decides which tokens get loss.")
    if any(each["shifted"] for each in columns):
        yield Text("Labels are shifted, so the mark is on the token that is predicted.")
    if any(each["tokenizer"] is None for each in columns):
        yield Text("The tokenizer is unknown. Pass --tokenizer to see text in place of ids.")
    for number, row in enumerate(rows):
        yield Text()
        for name, decoded in row.items():
            yield shown(f"row {number}, {name}: {_sizes(decoded)}", "bold")
            yield from _column_lines(decoded)


def _sizes(decoded: Decoded) -> str:
    sizes = [plural(decoded["tokens"], "token")]
    if decoded["loss_tokens"] is not None:
        sizes.append(f"{decoded['loss_tokens']:,} with loss")
    if decoded["padding"]:
        sizes.append(f"{decoded['padding']:,} of padding")
    return ", ".join(sizes)


def _column_lines(decoded: Decoded) -> Iterator[Text]:
    between = " " * (decoded["tokenizer"] is None)
    for number, document in enumerate(decoded["documents"], 1):
        if decoded["packed"]:
            yield Text(f"├─ document {number}: {plural(document['tokens'], 'token')}", "cyan")
        yield from _text_lines(document["spans"], between)
    if decoded["next"] is not None:
        yield Text.assemble(("└─ the last token predicts ", "cyan"), _marked(decoded["next"], True))


def _text_lines(spans: Sequence[Mapping[str, Any]], between: str) -> Iterator[Text]:
    """Each line has a margin and marks of its own, so that no text can pass for a heading."""
    margin, line = Text.assemble(("│ ", "cyan")), list[Text]()
    for span in spans:
        if "omitted" in span:
            if line:
                yield margin + Text(between).join(line)
            loss = f", {span['loss_tokens']:,} with loss" * bool(span["loss_tokens"])
            yield Text(f"┆ {plural(span['omitted'], 'token')} not shown{loss}", "cyan")
            line = []
            continue
        *whole, rest = span["text"].split("\n")
        for text in whole:
            yield margin + Text(between).join([*line, _marked(f"{text}\n", span["loss"])])
            line = []
        line += [_marked(rest, span["loss"])] if rest else []
    if line:
        yield margin + Text(between).join(line)


def _marked(text: str, loss: bool) -> Text:
    text = escaped(text).translate(_MARKS_SPELLED_OUT)
    return Text.assemble((f"{_OPEN}{text}{_CLOSE}", _LOSS_STYLE) if loss else text)
