"""Lists a pipeline's steps, for `repr` and for a notebook.

It calls nothing of an operation but `describe`, since `properties` and `count` may read data.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from feedline.plan.logical import NaryOp, Op
from feedline.preview.cells import as_html, cut, escaped, html_output

_MOST_BRANCHES = 20
_STEP_CHARS = 300
_STEP = "margin:2px 0;font-family:monospace;overflow-wrap:anywhere"
_BRANCH = "margin:4px 0;padding-left:10px;border-left:2px solid #8888"


class _StepTree(NamedTuple):
    """The descriptions of a pipeline's steps, in the order in which rows pass them."""

    branches: dict[str, "_StepTree"]
    """The pipelines that the first step joins."""
    left_out: int
    steps: list[str]

    @classmethod
    def of(cls, op: Op) -> "_StepTree":
        steps = [op.describe()]
        while op.inputs and not isinstance(op, NaryOp):
            (op,) = op.inputs.values()
            steps.append(op.describe())
        first = islice(op.inputs.items(), _MOST_BRANCHES)
        branches = {cut(name, _STEP_CHARS): cls.of(each) for name, each in first}
        shown = [cut(step, _STEP_CHARS) for step in reversed(steps) if step]
        return cls(branches, len(op.inputs) - len(branches), shown)

    def text(self) -> str:
        branches = [f"[{name}: {each.text()}]" for name, each in self.branches.items()]
        more = [f"[{self.left_out:,} more]"] if self.left_out else []
        return ", ".join([*branches, *more, *self.steps])

    def html(self) -> Iterator[str]:
        for name, each in self.branches.items():
            title = as_html(name, "opacity:.6")
            yield f'<div style="{_BRANCH}">{title}{"".join(each.html())}</div>'
        if self.left_out:
            yield f'<div style="{_BRANCH};opacity:.6">and {self.left_out:,} more</div>'
        for step in self.steps:
            name, bracket, rest = step.partition("(")
            words = as_html(name, "font-weight:bold") + as_html(bracket + rest)
            yield f'<div style="{_STEP}">{words}</div>'


def steps_text(op: Op) -> str:
    return f"<Pipeline: {escaped(_StepTree.of(op).text())}>"


def steps_html(op: Op) -> str:
    return html_output(f'<div style="opacity:.6">Pipeline</div>{"".join(_StepTree.of(op).html())}')
