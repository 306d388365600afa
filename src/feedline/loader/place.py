"""Where a loader stands."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from feedline.core.stream import Position


@dataclass(frozen=True)
class Place:
    """Where the next step starts."""

    epoch: int = 0
    rows: int = 0
    """Delivered in this epoch, on all ranks together."""
    earlier: int = 0
    """Rows of the stream that came before this epoch, if epochs carry on through it."""
    position: Position = None
    """None if it has to be worked out from the rows."""
    carried: Mapping[str, Any] = field(default_factory=dict)
    """What the epoch before left for this one to start from."""
    reweighted: bool = False
    """A mix has changed since this pass began, so the pass cannot be run again from its start."""
    eras: Mapping[str, Any] = field(default_factory=dict)
    """See `Eras.spells`."""
