"""Counts tokens, loss, padding and lengths for `check`, in memory that does not grow with rows."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
from rich.table import Table

from feedline.cli.output import Output
from feedline.cli.token_columns import OTHER_TOKENS, token_columns
from feedline.data.packed import IGNORED
from feedline.data.schema import Schema
from feedline.order.indices import Indices
from feedline.preview.cells import plural
from feedline.preview.table import shown

_PERCENTILES = {"min": 0, "p50": 50, "p90": 90, "p99": 99, "max": 100}
_HEADINGS = ("count", "mean", "min", "50%", "90%", "99%", "max")


def histogram(lengths: Indices) -> Counter[int]:
    values, counts = np.unique(lengths, return_counts=True)
    return Counter(dict(zip(values.tolist(), counts.tolist(), strict=True)))


def length_report(lengths: Mapping[int, int]) -> dict[str, Any] | None:
    """Sum up a histogram. A percentile is the least length that so many of the rows fit into."""
    if not lengths:
        return None
    values = sorted(lengths)
    so_far = np.cumsum([lengths[value] for value in values])
    count = int(so_far[-1])
    at = np.searchsorted(100 * so_far, [share * count for share in _PERCENTILES.values()])
    mean = _total(lengths) / count
    return {"count": count, "mean": mean} | {
        name: values[index] for name, index in zip(_PERCENTILES, at.tolist(), strict=True)
    }


def _total(lengths: Mapping[int, int]) -> int:
    return sum(length * rows for length, rows in lengths.items())


@dataclass
class _ColumnCounts:
    lengths: Counter[int] = field(default_factory=Counter)
    """The lengths of rows, without their padding."""
    documents: Counter[int] = field(default_factory=Counter)
    """The lengths of documents within packed rows."""
    sums: Counter[str] = field(default_factory=Counter)
    """The tokens of "padding" and with "loss", the rows "without loss", and the blocks whose labels
    are "targets" and not the ids."""
    largest_id: int = 0

    def add(self, lengths: Indices, padded: Indices, ids: Indices, batch_size: int) -> None:
        self.lengths.update(histogram(lengths))
        self.largest_id = max(self.largest_id, int(ids.max(initial=0)))
        firsts = np.arange(0, len(padded), batch_size)
        slots = np.maximum.reduceat(padded, firsts) @ np.diff(firsts, append=len(padded))
        self.sums["padding"] += int(slots - lengths.sum())

    def merge(self, other: "_ColumnCounts") -> None:
        self.lengths.update(other.lengths)
        self.documents.update(other.documents)
        self.sums.update(other.sums)
        self.largest_id = max(self.largest_id, other.largest_id)

    def report(self, loss: Counter[str] | None) -> dict[str, Any]:
        return {
            "tokens": _total(self.lengths),
            "loss_tokens": None if loss is None else loss["loss"],
            "rows_without_loss": None if loss is None else loss["without loss"],
            "padding": self.sums["padding"],
            "largest_id": self.largest_id,
            "lengths": length_report(self.lengths),
            "document_lengths": length_report(self.documents),
        }


class TokenCounts:
    def __init__(self) -> None:
        self._columns: defaultdict[str, _ColumnCounts] = defaultdict(_ColumnCounts)
        self._labels: dict[str, str] = {}

    def add(self, lists: Mapping[str, pa.Array], schema: Schema, batch_size: int = 1) -> None:
        """Count some rows. Each `batch_size` of them are taken to be padded to their longest."""
        for tokens in token_columns(lists, schema):
            ids, lengths, counts = tokens.ids, tokens.lengths, self._columns[tokens.name]
            counts.add(lengths[ids.present], ids.lengths, ids.values, batch_size)
            if tokens.starts is not None:
                real = tokens.starts[~tokens.padding]
                counts.documents.update(histogram(np.diff(np.flatnonzero(real), append=len(real))))
            # Among rows with labels, one without them has loss on every token.
            loss = lengths
            if (labels := tokens.labels) is not None:
                self._labels[tokens.name] = tokens.labels_name
                labelled = labels.flagged(labels.values != IGNORED)
                loss = np.where(labels.present, labelled, lengths)
                target = self._columns[tokens.labels_name]
                target.add(labelled[labels.present], labels.lengths, labels.values, batch_size)
                counts.sums["targets"] += OTHER_TOKENS in tokens.shifts(schema.shifted)
            counts.sums["loss"] += int(loss.sum())
            counts.sums["without loss"] += int((loss[ids.present] == 0).sum())

    def merge(self, other: "TokenCounts") -> None:
        self._labels |= other._labels
        for name, counts in other._columns.items():
            self._columns[name].merge(counts)

    def report(self) -> dict[str, dict[str, Any]]:
        """Report on each column. Labels are listed apart if they are other tokens than the ids."""
        report = {}
        for name, counts in self._columns.items():
            if name in self._labels.values():
                continue
            labels, is_source = self._labels.get(name), counts.sums["targets"] > 0
            report[name] = counts.report(counts.sums if labels and not is_source else None)
            if labels and is_source:
                report[labels] = self._columns[labels].report(counts.sums)
        return report


def print_counts(
    output: Output,
    columns: Mapping[str, Mapping[str, Any]],
    documents: Mapping[str, Any] | None = None,
) -> None:
    """Print each column's counts, and a table of lengths. `documents` are those before `pack`."""
    table = Table("Lengths in tokens")
    for heading in _HEADINGS:
        table.add_column(heading, justify="right", no_wrap=True)
    rows = {"documents before pack": documents}
    for name, counts in columns.items():
        output.line(f"{name}: {', '.join(_figures(counts))}.")
        if counts["document_lengths"]:
            rows["documents within rows"] = counts["document_lengths"]
        rows[f"rows of {name}"] = counts["lengths"]
    for name, lengths in rows.items():
        if lengths:
            table.add_row(shown(name), *(f"{figure:,.0f}" for figure in lengths.values()))
    if table.row_count:
        output.results.print(table)


def _figures(counts: Mapping[str, Any]) -> Iterator[str]:
    tokens, loss, padding = counts["tokens"], counts["loss_tokens"], counts["padding"]
    yield plural(tokens, "token")
    if loss is not None:
        yield f"{loss:,} with loss ({loss / max(1, tokens):.1%})"
        yield f"{plural(counts['rows_without_loss'], 'row')} without any"
    if padding:
        yield f"{padding:,} of padding ({padding / (tokens + padding):.1%})"
    yield f"largest id {counts['largest_id']}"
