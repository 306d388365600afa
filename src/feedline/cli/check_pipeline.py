"""`feedline check MODULE:NAME`: runs a pipeline, and counts its rows, tokens and skipped rows."""

import math
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from feedline.cli.arguments import load_target
from feedline.cli.output import Output
from feedline.cli.token_columns import token_columns, token_lists
from feedline.cli.token_counts import TokenCounts, histogram, length_report, print_counts
from feedline.data.block import Block
from feedline.data.schema import Projection, Schema
from feedline.data.transform import Identity, Outcome, Transform
from feedline.distributed.steps import VALID
from feedline.errors import ArgumentError, DataError
from feedline.loader.loader import Loader
from feedline.loader.stats import Stats
from feedline.pipeline import Pipeline, op_of
from feedline.plan.apply import Apply, apply
from feedline.plan.logical import Op
from feedline.preview.cells import plural
from feedline.text.documents import PrepareDocuments
from feedline.text.vocabulary import Tokenizers, tokenizers_of, warn_if_vocabularies_differ

_STEP_ROWS = 64
"""So many rows make the overhead of a step small, and still take little memory if they are long."""
_ROW = "\0row"


class _TokenLists(Transform):
    """Keeps only the columns that are counted. The others are still made, so their errors show."""

    name = "check"

    def __init__(self, schema: Schema) -> None:
        self._schema = schema

    def identity(self) -> Identity:
        return Identity(self.name, {}, None)

    def schema(self, before: Schema) -> Schema:
        return Schema(None)

    def apply(self, block: Block) -> Outcome:
        lists = token_lists(block, self._schema)
        return Outcome(Block({_ROW: np.ones(len(block), bool), **lists}, block.origins))


class _DocumentLengths(Transform):
    """Reports each length as an event. A transform may run twice, but an event counts once."""

    name = "document lengths"
    reads: Projection = frozenset()
    writes: Projection = frozenset()

    def identity(self) -> Identity:
        return Identity(self.name, {}, None)

    def schema(self, before: Schema) -> Schema:
        return before

    def apply(self, block: Block) -> Outcome:
        schema, ids = Schema(None), block.only(["input_ids", "attention_mask"])
        found = token_columns(token_lists(ids, schema), schema)
        lengths = histogram(found[0].lengths) if found else {}
        return Outcome(block, events={str(length): rows for length, rows in lengths.items()})


def _measuring_documents(op: Op) -> Op:
    """Measure documents before each `pack`, since packed rows do not show where one was cut."""
    op = op.rewritten(_measuring_documents)
    if isinstance(op, Apply) and isinstance(op.chain[0], PrepareDocuments):
        return replace(op, chain=(_DocumentLengths(), *op.chain))
    return op


@dataclass
class _PipelineCounts:
    schema: Schema
    tokenizers: Tokenizers
    batch_size: int | None
    """How many rows are padded to one length. None stands for all rows of a step."""
    rows: int = 0
    tokens: TokenCounts = field(default_factory=TokenCounts)
    ended: bool = False
    failure: str | None = None

    def read(self, loader: Loader, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        try:
            for batch in loader:
                if (valid := batch.pop(VALID, None)) is not None:
                    batch = {name: cells.filter(valid) for name, cells in batch.items()}
                rows = len(batch.pop(_ROW))
                self.tokens.add(batch, self.schema, self.batch_size or rows)
                self.rows += rows
                if time.monotonic() >= deadline:
                    return
            self.ended = True
        except DataError as error:
            self.failure = str(error)

    def report(self, stats: Stats, limit: float) -> dict[str, Any]:
        lengths, events = Counter[int](), []
        for (step, event), rows in stats.events.items():
            if step == _DocumentLengths.name:
                lengths[int(event)] += rows
            elif event != "repeated" or not stats.sources:  # Their passes say it exactly.
                events.append({"step": step, "event": event, "rows": rows})
        columns = self.tokens.report()
        problems = [{"file": None, "place": None, "reason": why} for why in self._problems(columns)]
        return {
            "ok": not problems,
            "rows": self.rows,
            "complete": self.ended and stats.rows < limit,
            "tokens": columns,
            "documents": length_report(lengths),
            "sources": {name: total._asdict() for name, total in stats.sources.items()},
            "truncated": stats.total("truncated"),
            "skipped": stats.skipped,
            "events": events,
            "errors": list(stats.errors),
            "problems": problems,
        }

    def _problems(self, columns: Mapping[str, Mapping[str, Any]]) -> Iterator[str]:
        if self.failure is not None:
            yield self.failure
        elif self.ended and not self.rows:
            yield "The pipeline gives no rows."
        for name, counts in columns.items():
            if counts["loss_tokens"] == 0:
                yield f"No token of {name} gets loss. Look at its labels with feedline peek."
            largest, tokenizers = counts["largest_id"] or 0, self.tokenizers.get(name, [])
            if tokenizers and all(largest > max(each.vocabulary) for each in tokenizers):
                yield (
                    f"{name} has the id {largest:,}, which {tokenizers[0].name} lacks. Token files "
                    "in the mix may have another vocabulary, or another dtype."
                )

    def __str__(self) -> str:
        return plural(self.rows, "row")


@dataclass(frozen=True)
class PipelineCheck:
    """The settings of a check. None leaves one as the user's Loader has it, or at its default."""

    rows: int | None
    seconds: float | None
    batch_size: int | None
    seed: int | None

    def run(self, output: Output, target: str) -> bool:
        """Print the result, and say whether it is free of problems."""
        op, batch_size, seed = self._target(target)
        pipeline = Pipeline(apply(_measuring_documents(op), _TokenLists(op.properties.schema)))
        step_rows = batch_size and batch_size * math.ceil(_STEP_ROWS / batch_size)
        seen = _PipelineCounts(op.properties.schema, tokenizers_of(op), batch_size)
        with (
            Loader(pipeline, step_rows, seed=seed, rank=0, world_size=1, format="arrow") as loader,
            output.live(seen),
        ):
            with suppress(KeyboardInterrupt):
                seen.read(loader, math.inf if self.seconds is None else self.seconds)
            report = seen.report(loader.stats(), self.rows or math.inf)
        if output.as_json:
            output.json(report)
        else:
            _print(output, report)
        return not report["problems"]

    def _target(self, target: str) -> tuple[Op, int | None, int]:
        found, batch_size, seed = load_target(target), self.batch_size, self.seed
        if isinstance(found, Loader):
            batch_size = batch_size or found.batch_size
            seed = found.seed if seed is None else seed
            found = found.pipeline
        if self.rows is not None:
            found = found.take(self.rows)
        op = op_of(found, "check")
        if op.properties.endless and self.seconds is None:
            raise ArgumentError(f"{target} never ends. Limit the check with --rows or --seconds.")
        if op.properties.grouped and batch_size is not None:
            raise ArgumentError(
                f"batch_by or batch_by_length makes the batches of {target}. Drop --batch-size."
            )
        warn_if_vocabularies_differ(op)
        return op, None if op.properties.grouped else batch_size or 1, seed or 0


def _print(output: Output, report: Mapping[str, Any]) -> None:
    print_counts(output, report["tokens"], report["documents"])
    all_tokens = sum(each["tokens"] or 0 for each in report["sources"].values())
    for name, total in report["sources"].items():
        sizes = [plural(total["rows"], "row")]
        if total["tokens"]:
            share = total["tokens"] / all_tokens
            sizes.append(f"{plural(total['tokens'], 'token')} ({share:.1%})")
        output.line(
            f"source {name}: {', '.join(sizes)}, seen whole {plural(total['passes'], 'time')}"
        )
    for each in report["events"]:
        output.line(f"{each['step']}: {each['rows']:,} {each['event']}")
    for line in [*report["errors"], *(each["reason"] for each in report["problems"])]:
        output.line(line)
    rows = plural(report["rows"], "row")
    extent = rows if report["complete"] else f"The first {rows}"
    if bad := sum(e["rows"] for e in report["events"] if e["event"] in ("skipped", "masked")):
        extent += f", {bad:,} more skipped or masked"
    output.verdict(extent, len(report["problems"]))
