"""`Pipeline.classes`: follows the names of classes from the sources through the steps."""

from collections.abc import Collection

from feedline.data.transform import Transform
from feedline.errors import ArgumentError, listed, warn
from feedline.media.augment import Augment
from feedline.media.image.step import DecodeImage
from feedline.ops.columns import Drop, Rename, Select
from feedline.plan.logical import NaryOp, Op
from feedline.plan.read import Read, RowSource
from feedline.sources.class_names import Classes, ClassNames, LabeledPart, united
from feedline.sources.tables.source import TableFiles
from feedline.text.documents import PrepareDocuments
from feedline.text.pack import Pack

_USUAL: tuple[tuple[str, ...], ...] = (("label",), ("labels",))
_EARLIER = "Take classes from the pipeline before that step"


def classes_of(op: Op) -> list[str] | None:
    if not (found := class_names(op)):
        return None
    live = {path: each for path, each in found.items() if not each.dropped} or found
    paths = [path for path in _USUAL if path in live][:1] or list(live)
    classes = live[paths[0]]
    if not classes.dropped and len({live[path] for path in paths}) > 1:
        raise ArgumentError(
            f"classes: {listed(map('.'.join, paths))} each have their own. Choose a column, as in "
            f"pipeline.select({paths[0][0]!r}).classes."
        )
    if classes.problem:
        raise ArgumentError(f"classes: {classes.problem}.")
    if classes.doubt:
        warn(f"classes: {classes.doubt}.")
    return list(classes.names)


def class_names(op: Op, *, reads: bool = True) -> ClassNames:
    """Find the names for all label columns, even those that steps have dropped or rewritten.

    Without `reads` no file is opened, so only the files count that a source has already looked
    into.
    """
    if isinstance(op, Read):
        found = _of_source(op.source, reads)
    elif isinstance(op, NaryOp):
        parts = [
            LabeledPart(
                f"source {name!r}",
                class_names(each, reads=reads),
                () if op.joins_columns else each.properties.schema.seen,
            )
            for name, each in op.inputs.items()
        ]
        found = united(parts)
    else:
        found = class_names(op.inputs[""], reads=reads)
    for step in op.transforms if found else ():
        found = _after(step, found)
    if not found or (kept := op.keep if isinstance(op, Pack) else op.columns) is None:
        return found
    return _without({path[0] for path in found} - set(kept), found, op.describe())


def _of_source(source: RowSource, reads: bool) -> ClassNames:
    if reads and isinstance(source, TableFiles):
        return source.checked_class_names
    return getattr(source, "class_names", dict)()


def _after(step: Transform, found: ClassNames) -> ClassNames:
    """Work out what a step makes of the names that were `found` before it."""
    if step.drops_only or isinstance(step, Select | PrepareDocuments):
        return found  # What these two keep shows in their operation's columns.
    if isinstance(step, Drop):
        return _without(step.writes, found, step.name)
    live = {path: each for path, each in found.items() if not each.dropped}
    if isinstance(step, Rename):
        renamed = {
            (*(step.columns(path[:1]) or ()), *path[1:]): each for path, each in live.items()
        }
        return {path: each for path, each in found.items() if each.dropped} | renamed
    if step.writes is None:
        doubt = (
            f"{step.name} may have changed the labels, and these are the names from before it. "
            f"{_EARLIER}, or tell map which columns it changes with writes="
        )
        return found | {path: c._replace(doubt=c.doubt or doubt) for path, c in live.items()}
    found, carried = dict(found), _carried(step)
    for path, each in live.items():
        if path[0] in step.writes and not each.problem:
            problem = (
                f"{step.name} rewrites {path[0]!r}, so its numbers may stand for other classes"
            )
            found[path] = Classes(each.names, f"{problem}. {_EARLIER}")
    return found | {(carried[p[0]], *p[1:]): each for p, each in live.items() if p[0] in carried}


def _carried(step: Transform) -> dict[str, str]:
    """Map the columns from which the step only removes lost boxes' entries to their new names."""
    if isinstance(step, DecodeImage) and step.annotations is not None:
        return step.annotations.box_columns
    if isinstance(step, Augment):
        roles = step.identity().arguments["columns"]
        return {name: name for name, role in roles.items() if role == "labels"}
    return {}


def _without(columns: Collection[str], found: ClassNames, step: str) -> ClassNames:
    return found | {
        path: Classes(each.names, f"{step} leaves out {path[0]!r}. {_EARLIER}", dropped=True)
        for path, each in found.items()
        if path[0] in columns and not each.dropped
    }
