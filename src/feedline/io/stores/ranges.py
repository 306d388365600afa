"""Many short ranges of many files, in one call."""

from collections import defaultdict
from collections.abc import Sequence

from feedline.io.stores.file import File, together
from feedline.io.stores.local import LocalStore

_MOST_JOINED = 8 << 20


def read_ranges(files: Sequence[File], starts: Sequence[int], size: int) -> list[bytes]:
    """For each of the files, `size` bytes from its start on, or as many as there are."""
    places: dict[int, list[int]] = defaultdict(list)
    for place, file in enumerate(files):
        places[id(file)].append(place)
    parts, runs = [b""] * len(files), []
    for own in places.values():
        file = files[own[0]]
        if isinstance(file.store, LocalStore):
            found = file.store.read_each(file, [starts[place] for place in own], size)
            for place, data in zip(own, found, strict=True):
                parts[place] = data
        else:
            runs += _runs(sorted(own, key=starts.__getitem__), starts, size)

    def fetch(run: list[int]) -> None:
        first = starts[run[0]]
        data = files[run[0]].read(first, starts[run[-1]] + size)
        for place in run:
            parts[place] = data[starts[place] - first : starts[place] - first + size]

    together(fetch, runs)
    return parts


def _runs(places: list[int], starts: Sequence[int], size: int) -> list[list[int]]:
    """Ranges that touch take one request. Nothing between two ranges is fetched."""
    runs = [places[:1]]
    for place in places[1:]:
        touches = starts[place] <= starts[runs[-1][-1]] + size
        if touches and starts[place] - starts[runs[-1][0]] < _MOST_JOINED:
            runs[-1].append(place)
        else:
            runs.append([place])
    return runs
