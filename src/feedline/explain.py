"""The plan of a pipeline, for people to read."""

from collections.abc import Iterator

from feedline.data.transform import Transform
from feedline.ops.shuffle import Shuffle
from feedline.plan.logical import Op
from feedline.plan.passes import fuse_transforms, order_of
from feedline.shuffle_quality import ShuffleQuality, shuffle_qualities


def explain(op: Op) -> str:
    order, root = order_of(op), fuse_transforms(op)
    own = [transform for chain in root.properties.pending for transform in chain]
    # Reading is deferred too, unless something needs the rows before the ranks get theirs.
    lines = list(_lines(root, shuffle_qualities(root, order), own, lazy=True))
    if root.properties.endless:
        length = "It never ends."
    elif (rows := root.count()) is not None:
        length = f"It has {rows:,} rows a pass."
    else:
        length = "Its length is known only by running it."
    seek = "is arithmetic" if root.properties.counted else "runs the shared work forward"
    legend = "Every rank runs the shared steps for all rows, and the own steps for its rows only."
    return "\n".join([*lines, "", f"{length} seek {seek}.", legend])


def _lines(
    op: Op, shuffles: Iterator[ShuffleQuality], own: list[Transform], lazy: bool
) -> Iterator[str]:
    """A line for each step, sources first. `lazy` says that no later step needs the rows early."""
    lazy_below = lazy and all(transform.one_to_one for transform in op.transforms)
    for name, below in op.inputs.items():
        if not name:
            yield from _lines(below, shuffles, own, lazy_below)
            continue
        yield f"{'':8}{name}:"
        for line in _lines(below, shuffles, own, lazy_below):
            yield f"{line[:8]}  {line[8:]}"

    if op.transforms:
        yield from (
            _line(each in own, each.describe()) for each in op.transforms if not each.hidden
        )
    elif isinstance(op, Shuffle):
        yield _line(False, f"shuffle, {next(shuffles)}")
    else:
        yield _line(lazy and op.properties.counted and not op.inputs, op.describe())


def _line(own: bool, text: str) -> str:
    return f"{'own' if own else 'shared':8}{text}"
