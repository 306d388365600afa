"""`Encoder`, its JSON files, and `fit`, which learns one from a pipeline.

An encoder is a sequence of steps. A step either has a rule for each of some columns, or stacks
several columns into one.
"""

import dataclasses
import json
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from typing import Any, TypeAlias

from feedline.data.block import Block
from feedline.data.column import Column
from feedline.data.schema import ColumnNames, Projection
from feedline.data.transform import Identity, Transform
from feedline.errors import ArgumentError, DataError, StateError, check_columns, unknown_format
from feedline.io.stores.local import LocalPath, local_path, read_whole, write_whole
from feedline.plan.apply import apply, check_whole_pass
from feedline.plan.logical import Op
from feedline.tabular.categories import Categories, Numbering, ValueCounts
from feedline.tabular.conversion import Category, Conversion, as_data_error
from feedline.tabular.hashing import Hashing
from feedline.tabular.numeric import Logarithm, Stacking
from feedline.tabular.scale import Moments, Scale, Scaling

FORMAT = 2
"""Format 1 has one fitted rule for each column. An encoder that fits it is still saved in it."""

Rule: TypeAlias = Scaling | Numbering | Logarithm | Hashing
Step: TypeAlias = Mapping[str, Rule] | Stacking
_KINDS: dict[str, type[Rule]] = {
    "scale": Scaling,
    "categories": Numbering,
    "log1p": Logarithm,
    "hash": Hashing,
}


class Encoder:
    """A function of columns that scales, numbers, hashes or stacks some of them.

    `Pipeline.fit` returns one, and `Log1p`, `Hash` and `Stack` are encoders too. Give it to
    `Pipeline.map_batches`, or call it on a dict of columns, a data frame or an Arrow table. Columns
    that it does not name stay as they are.

    Example:
        >>> import feedline as fl
        >>> cars = fl.source([{"make": "Fiat", "age": 2}, {"make": "Audi", "age": 6}])
        >>> encoder = cars.fit(fl.Scale("age"), fl.Categories("make"))
        >>> list(cars.map_batches(encoder).rows())
        [{'make': 1, 'age': -1.0}, {'make': 0, 'age': 1.0}]
        >>> encoder.sizes
        {'make': 3}
    """

    def __init__(self, *steps: Step) -> None:
        self._steps = steps

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also load the pickles of release 0.1.0, which have `_rules` in place of `_steps`."""
        self._steps = state["_steps"] if "_steps" in state else (state["_rules"],)

    @property
    def categories(self) -> dict[str, list[Category]]:
        """For each column that `Categories` numbered, its values in the order of their ids."""
        return {n: list(r.values) for n, r in self._each_rule() if isinstance(r, Numbering)}

    @property
    def sizes(self) -> dict[str, int]:
        """For each numbered or hashed column, the number of rows that its embedding needs.

        That includes one row for the reserved id, which missing and unseen values get.
        """
        return {
            name: 1 + (rule.buckets if isinstance(rule, Hashing) else len(rule.values))
            for name, rule in self._each_rule()
            if isinstance(rule, Numbering | Hashing)
        }

    @property
    def scales(self) -> dict[str, tuple[Any, Any]]:
        """For each column that `Scale` scaled, the pair `(center, spread)`.

        A value becomes `(value - center) / spread`. For a column of lists, both are lists.
        """
        return {n: (r.center, r.spread) for n, r in self._each_rule() if isinstance(r, Scaling)}

    def __call__(self, batch: Any) -> dict[str, Any]:
        """Encode a batch of your own, such as a request to a server.

        Args:
            batch: A dict of columns, a pandas or Polars data frame, or an Arrow table.

        Returns:
            A dict of columns. Those that the encoder does not name come back untouched.
        """
        return _Encode(self).call(batch)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Encoder) and self._steps == other._steps

    def __repr__(self) -> str:
        return f"<{type(self).__name__}: {', '.join(_inputs(self._steps))}>"

    def save(self, path: LocalPath) -> None:
        """Write the encoder to one JSON file, atomically.

        Args:
            path: The local file to write. One that exists is replaced.
        """
        saved = _saved(self._steps)
        number = FORMAT if "steps" in saved else 1
        text = json.dumps({"feedline_encoder": number, **saved}, indent=1)
        write_whole("save", local_path("path", path), text.encode())

    @classmethod
    def load(cls, path: LocalPath) -> "Encoder":
        """Read an encoder from a file that `Encoder.save` wrote.

        Args:
            path: The local file to read.
        """
        content = read_whole("load", local_path("path", path))
        try:
            saved = json.loads(content)
            if (found := saved["feedline_encoder"]) in (1, FORMAT):
                steps = list(map(_loaded, [saved] if found == 1 else saved["steps"]))
                _inputs(steps)
                return Encoder(*steps)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise StateError(
                f"load: {path} is damaged, or holds no encoder ({error!r})."
            ) from error
        raise StateError(unknown_format(f"load: {path}", found, FORMAT))

    def _each_rule(self) -> list[tuple[str, Rule]]:
        return [item for step in self._steps if isinstance(step, Mapping) for item in step.items()]

    def _identity(self) -> Identity:
        """What a cache's fingerprint sees of the encoder, also where a user's function holds it."""
        return Identity("encoder", _saved(self._steps), None)

    def _as_transform(self) -> Transform:
        return _Encode(self)


def _saved(steps: Sequence[Step]) -> dict[str, Any]:
    kinds = {kind: name for name, kind in _KINDS.items()}

    def saved(step: Step) -> dict[str, Any]:
        if isinstance(step, Stacking):
            return {"stack": dataclasses.asdict(step)}
        rules = {n: {"kind": kinds[type(r)], **dataclasses.asdict(r)} for n, r in step.items()}
        return {"columns": rules}

    match steps:
        case [Mapping() as rules] if {*map(type, rules.values())} <= {Scaling, Numbering}:
            return saved(rules)
    return {"steps": list(map(saved, steps))}


def _loaded(saved: dict[str, Any]) -> Step:
    if "stack" in saved:
        return Stacking(**saved["stack"] | {"columns": tuple(saved["stack"]["columns"])})
    return {name: _KINDS[rule.pop("kind")](**rule) for name, rule in saved["columns"].items()}


def _inputs(steps: Iterable[Mapping[str, object] | Stacking]) -> list[str]:
    """List the columns that must go in, and refuse a step that reads one that `Stack` has taken."""
    inputs: dict[str, None] = {}
    made: set[str] = set()
    gone: dict[str, str] = {}
    for step in steps:
        for name in step.columns if isinstance(step, Stacking) else step:
            if name in gone:
                raise ArgumentError(
                    f"The column {name!r} is needed after Stack has moved it into {gone[name]!r}. "
                    "Put Stack last."
                )
            if name not in made:
                inputs[name] = None
        if isinstance(step, Stacking):
            gone |= dict.fromkeys(step.columns, step.into)
            gone.pop(step.into, None)
            made.add(step.into)
    return list(inputs)


def _encoded(block: Block, step: Step) -> Block:
    if isinstance(step, Stacking):
        new: dict[str, Column] = {step.into: step.stack(block.select(step.columns).columns)}
        block = block.renamed(dict.fromkeys([*step.columns, step.into]))
    else:
        given = block.select(list(step)).columns
        new = {name: rule.encode(name, given[name]) for name, rule in step.items()}
    return Block(block.columns_with(new), block.origins)


class _Encode(Conversion):
    """The transform that `map_batches` runs for an encoder."""

    def __init__(self, encoder: Encoder) -> None:
        self.name = f"map_batches({type(encoder).__name__})"
        self._steps = encoder._steps
        self._stacks = [step for step in self._steps if isinstance(step, Stacking)]
        self.reads = frozenset(_inputs(self._steps))
        self.writes = self.reads | {step.into for step in self._stacks}

    def identity(self) -> Identity:
        return Identity("map_batches", {"encoder": Encoder(*self._steps)._identity()}, None)

    def convert(self, block: Block) -> dict[str, Column]:
        for step in self._steps:
            block = _encoded(block, step)
        return block.columns_with({})

    def columns(self, known: ColumnNames) -> ColumnNames:
        for step in self._stacks:
            gone = {*step.columns, step.into}
            known = known and (*(name for name in known if name not in gone), step.into)
        return known


class _Requests(dict[str, Scale | Categories]):
    """A step whose rules have yet to be learned: for each column, what the user asked for."""


def _accumulator_of(request: Scale | Categories) -> Any:
    return Moments if isinstance(request, Scale) else ValueCounts


def fit(
    op: Op,
    encoders: Sequence[Scale | Categories | Encoder],
    scan: Callable[[Op], Generator[Block, None, None]],
) -> Encoder:
    """Chain the encoders into one. If none of them has anything to learn, no row is read."""
    steps = _in_steps(encoders)
    check_columns("fit", sorted(_inputs(steps)), op.columns)
    rules = _learn(op, steps, scan) if any(isinstance(step, _Requests) for step in steps) else {}
    return Encoder(*({n: rules[n] for n in s} if isinstance(s, _Requests) else s for s in steps))


def _in_steps(encoders: Sequence[Scale | Categories | Encoder]) -> list[Step | _Requests]:
    steps: list[Step | _Requests] = []
    requests = _Requests()
    for encoder in encoders:
        if isinstance(encoder, Encoder):
            steps += encoder._steps
            continue
        if not isinstance(encoder, Scale | Categories):
            raise ArgumentError(
                "fit takes fl.Scale, fl.Categories, fl.Log1p, fl.Hash and fl.Stack, as in "
                f'fit(fl.Scale("age")), but got {encoder!r:.60}.'
            )
        for name in encoder.columns:
            if requests.setdefault(name, encoder) is not encoder:
                raise ArgumentError(f"fit: two encoders have the column {name!r}. Give it to one.")
            if not (steps and isinstance(last := steps[-1], _Requests)):
                steps.append(last := _Requests())
            last[name] = encoder
    if not steps:
        raise ArgumentError('fit needs a column to learn, as in fit(fl.Scale(["age"])).')
    return steps


def _learn(
    op: Op, steps: Sequence[Step | _Requests], scan: Callable[[Op], Generator[Block, None, None]]
) -> dict[str, Rule]:
    """Learn all rules in one pass. Workers convert the columns, and the caller adds them up."""
    convert = _ConvertForFit(_needed_to_learn(steps))
    check_whole_pass("fit", op)
    requests = {
        n: each for step in steps if isinstance(step, _Requests) for n, each in step.items()
    }
    accumulators = {name: _accumulator_of(each)(name, each) for name, each in requests.items()}
    rows = 0
    with as_data_error("fit"), closing(scan(apply(op, convert))) as blocks:
        for block in blocks:
            rows += len(block)
            for name, accumulator in accumulators.items():
                values: Any = block.columns[name]
                if type(values) is list:  # The engine has joined blocks of different types.
                    values = accumulator.prepare(name, values)
                accumulator.add(values)
        if not rows:
            raise DataError("fit: the pipeline has no rows to learn from.")
        return {name: accumulator.finish() for name, accumulator in accumulators.items()}


def _needed_to_learn(steps: Sequence[Step | _Requests]) -> list[Step | _Requests]:
    """Keep the steps that are to be learned, and the parts of earlier ones that feed them."""
    kept: list[Step | _Requests] = []
    needed: set[str] = set()
    for step in reversed(steps):
        if isinstance(step, _Requests):
            for name in sorted(needed & step.keys()):
                raise ArgumentError(
                    f"fit learns in one pass, but the column {name!r} is fitted, and then goes "
                    "into another that is. Call fit twice, and give the first result to the second."
                )
            needed |= step.keys()
            kept.append(step)
        elif not isinstance(step, Stacking):
            if rules := {name: rule for name, rule in step.items() if name in needed}:
                kept.append(rules)
        elif step.into in needed:
            needed = (needed - {step.into}) | set(step.columns)
            kept.append(step)
    return kept[::-1]


class _ConvertForFit(Conversion):
    """Applies the rules that are known, and prepares the columns whose rules are being learned."""

    name = "fit"

    def __init__(self, steps: Sequence[Step | _Requests]) -> None:
        self._steps = steps
        self.reads = frozenset(_inputs(steps))

    def identity(self) -> Identity:
        return Identity(self.name, {"encoders": self._steps}, None)

    def convert(self, block: Block) -> dict[str, Column]:
        prepared: dict[str, Column] = {}
        for step in self._steps:
            if isinstance(step, _Requests):
                given = block.select(list(step)).columns
                for name, request in step.items():
                    prepared[name] = _accumulator_of(request).prepare(name, given[name])
            else:
                block = _encoded(block, step)
        return prepared

    def needs(self, projection: Projection) -> Projection:
        return self.reads
