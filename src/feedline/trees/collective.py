"""XGBoost's collective, for Python values. Outside a communicator there is one worker."""

from typing import TypeVar

from xgboost import collective

T = TypeVar("T")


def rank() -> int:
    return int(collective.get_rank())


def broadcast(value: T, sender: int) -> T:
    """The sender's value, on every worker."""
    if collective.get_world_size() == 1:
        return value
    wrapped: tuple[T] = collective.broadcast((value,), sender)  # It refuses a bare None.
    return wrapped[0]


def gather(value: T) -> list[T]:
    """Every worker's value, by rank, on every worker."""
    return [broadcast(value, sender) for sender in range(collective.get_world_size())]
