"""The warning for steps that skip every row, and would else end a run without a word."""

from collections.abc import Collection

from feedline.data.stream import Stream
from feedline.errors import warn
from feedline.runtime.metrics import Metrics

_WITHOUT_WAITING = 1000
"""After so many rows the warning comes at once, since the pass may be long or endless."""


def warning_if_all_skipped(spans: Stream, metrics: Metrics, steps: Collection[str]) -> Stream:
    """The same pass. `steps` are the labels of those that make it."""

    def skipped_so_far() -> int:
        events = metrics.events()
        return sum(events.get((step, "skipped"), 0) for step in steps)

    def first() -> str:
        error = metrics.first_error(steps)
        return f"The first error was: {error}" if error else "They are too long."

    earlier = skipped_so_far()
    for span in spans:
        yield span
        if len(span.rows):
            break
        if (skipped := skipped_so_far() - earlier) >= _WITHOUT_WAITING:
            warn(f"No row has come yet, and {skipped:,} were skipped. {first()}")
            break
    else:
        if skipped := skipped_so_far() - earlier:
            warn(f"No row is left, and {skipped:,} were skipped. {first()}")
        return
    del span  # Its rows must not stay for the whole pass.
    yield from spans
