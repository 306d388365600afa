"""The plan of a pipeline, for people to read."""

from collections.abc import Iterator

from feedline.core.node import Node
from feedline.core.transform import Transform
from feedline.steps.apply import Transforms
from feedline.steps.concat import Concat
from feedline.steps.shuffle import Shuffle


def explain(root: Node) -> str:
    own = [transform for chain in root.pending for transform in chain]
    # Reading is deferred too, unless something needs the rows before they are dealt to the ranks.
    lines = list(_lines(root, own, share=1.0, lazy=True))
    if root.endless:
        length = "It never ends."
    elif (rows := root.count()) is not None:
        length = f"It has {rows:,} rows a pass."
    else:
        length = "Its length is known only by running it."
    seek = "seek is arithmetic." if root.counted else "seek runs the shared work forward."
    legend = "Every rank runs the shared steps for all rows, and the own steps for its rows only."
    return "\n".join([*lines, "", f"{length} {seek}", legend])


def _lines(node: Node, own: list[Transform], share: float, lazy: bool) -> Iterator[str]:
    lazy_below = lazy and (node.counted or not isinstance(node, Transforms) or not node.signature())
    for name, below in node.inputs.items():
        if not name:
            yield from _lines(below, own, share, lazy_below)
            continue
        yield f"{'':8}{name}:"
        part = share if isinstance(node, Concat) else share / len(node.inputs)
        for line in _lines(below, own, part, lazy_below):
            yield f"{line[:8]}  {line[8:]}"

    if isinstance(node, Transforms):
        for transform in node.chain:
            if not transform.hidden:
                yield _line(transform in own, transform.describe())
    elif isinstance(node, Shuffle):
        window = node.window(share)
        how = "whole" if node.input.size.rows <= window else f"in windows of {window:,} rows"
        yield _line(False, f"shuffle, {how}")
    else:
        yield _line(lazy and node.counted and not node.inputs, node.describe())


def _line(own: bool, text: str) -> str:
    return f"{'own' if own else 'shared':8}{text}"
