"""From the plan that the user wrote to the one that runs, and the choice of its order's version.

`compile_plan` rewrites the tree, and then turns it into physical operators. Each rewrite is a
function from one plan to another. They are passes in the sense of a compiler, not passes over data.
"""

from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from feedline.data.schema import Projection
from feedline.data.stream import Position, Stream
from feedline.data.transform import Identity
from feedline.errors import ArgumentError, listed
from feedline.order.hashing import derive
from feedline.order.spec import DEFAULT_ORDER, ORDERS, OrderSpec
from feedline.plan.apply import Apply
from feedline.plan.logical import Op, Properties, Size, UnaryOp
from feedline.plan.physical import Operator, Scope
from feedline.runtime.run import Run


class Plan(NamedTuple):
    """A pipeline that is ready to run."""

    root: Operator[Any]
    order: OrderSpec

    def scope(self, run: Run, seed: int, epoch: int = 0) -> Scope:
        return Scope(run, self.order, derive(self.order.seed_key, seed), epoch)

    def open(self, run: Run, seed: int, position: Position = None) -> Stream:
        """The stream of the first epoch."""
        return self.root.open(self.scope(run, seed), position)


def compile_plan(op: Op, projection: Projection = None) -> Plan:
    """Make a plan ready to run. Rows get at least the columns of `projection`, and maybe more."""
    order = order_of(op)
    op = fuse_transforms(op)
    op = push_down_projection(op, projection)
    op = choose_read_order(op)
    return Plan(op.lower(), order)


def fuse_transforms(op: Op) -> Op:
    """Join shared transforms that have only transforms between them, so that they run as one task.

    Positions nest as the resulting operations do, so saved states rely on this pass. It also
    removes `WithOrder`, which only marks the plan.
    """
    if isinstance(op, WithOrder):
        return fuse_transforms(op.input)
    op = op.rewritten(fuse_transforms)
    if not (isinstance(op, Apply) and op.shared):
        return op
    below, chain = op.input, op.chain
    while isinstance(below, Apply):
        chain = below.chain + chain
        if below.shared:
            return Apply(below.input, chain)
        below = below.input
    return op


def push_down_projection(op: Op, projection: Projection) -> Op:
    """Tell each source which columns later steps use."""
    needed = op.needs(projection)
    return op.rewritten(lambda each: push_down_projection(each, needed)).with_projection(projection)


def choose_read_order(op: Op, random: bool = False) -> Op:
    """Let a source be read in random order if a shuffle follows, and no step between forbids it."""
    op = op.in_random_order() if random else op
    random = {"any": random, "fixed": False, "random": True}[op.properties.input_order]
    return op.rewritten(lambda each: choose_read_order(each, random))


def with_order(op: Op, version: object) -> Op:
    """Ask for a version of the order. Tests may give a small `OrderSpec` in place of a version."""
    if not isinstance(version, OrderSpec) and (type(version) is not int or version not in ORDERS):
        raise ArgumentError(f"with_order takes one of {listed(ORDERS)}, but got {version!r}.")
    return WithOrder(op, version if isinstance(version, OrderSpec) else ORDERS[version])


def order_of(op: Op, lanes: int = 1) -> OrderSpec:
    """The constants that decide the order of a whole plan."""
    order = asked_order(op) or DEFAULT_ORDER
    if order.small_bytes is None:
        return order
    return order.settled(small=lanes == 1 and sum(_shuffled(op).values()) <= order.small_bytes)


def in_saved_order(op: Op, version: int, *, small: bool) -> Op:
    """The plan in the order that a saved run has, unless it asks for another."""
    order = asked_order(op) or ORDERS.get(version, DEFAULT_ORDER)
    return WithOrder(op, order.settled(small=small))


def _shuffled(op: Op) -> Counter[object]:
    """The bytes of each source that the plan shuffles.

    A source of a mix counts even with the weight 0, so that no change of weights changes the order.
    """
    found = Counter(op.shuffled_bytes())
    for each in op.branches.values():
        found |= _shuffled(each)
    return found


def asked_order(op: Op) -> OrderSpec | None:
    """The order that `with_order` asks for anywhere in the plan, if it does. The last call wins."""
    asked = _asked_orders(op)
    if len(asked) > 1:
        versions = listed(sorted(order.version for order in asked))
        raise ArgumentError(
            f"The pipelines that are joined have the orders {versions}, but a run has one. "
            "Call with_order on the result."
        )
    return asked.pop() if asked else None


def _asked_orders(op: Op) -> set[OrderSpec]:
    if isinstance(op, WithOrder):
        return {op.order}
    return set().union(*map(_asked_orders, op.branches.values()))


@dataclass(frozen=True, eq=False)
class WithOrder(UnaryOp):
    """Marks the order of the whole plan. It changes no row by itself."""

    order: OrderSpec

    def identity(self) -> Identity:
        return Identity("with_order", {"version": self.order.version}, None)

    def describe(self) -> str:
        return f"with_order({self.order.version})"

    def analyze(self) -> Properties:
        return replace(self.input.properties, windowed=False, input_order="any")

    def count(self) -> int | None:
        return self.input.count()

    def size(self, order: OrderSpec) -> Size:
        return self.input.size(order)

    def lower(self) -> Operator[Any]:
        return self.input.lower()
