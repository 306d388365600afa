"""Photographs like ImageNet's, about 500 x 375 and 110 KB, and tables that name them."""

import random
from pathlib import Path

from harness import DATA

WALLPAPERS = Path("/usr/share/backgrounds/mate")
_WIDTH, _HEIGHT, _EACH = 500, 375, 64


def photographs():
    """A folder of them, cut once from Debian's mate-backgrounds."""
    from PIL import Image

    folder = DATA / "photographs"
    if folder.exists():
        return folder
    # The painting has the fine detail that the photographs' soft backgrounds lack.
    sources = [
        *sorted(WALLPAPERS.glob("nature/*.jpg")),
        *[WALLPAPERS / "abstract/Elephants.jpg"] * 4,
    ]
    if not sources[-1].exists():
        raise SystemExit("Name a folder of JPEG files, or run: apt-get install mate-backgrounds")
    (partial := DATA / "photographs.partial").mkdir(parents=True, exist_ok=True)
    rng = random.Random(0)
    for number, source in enumerate(sources):
        image = Image.open(source).convert("RGB")
        for cut in range(_EACH):
            zoom = rng.uniform(1.5, min(image.width / _WIDTH, image.height / _HEIGHT))
            left = rng.uniform(0, image.width - _WIDTH * zoom)
            top = rng.uniform(0, image.height - _HEIGHT * zoom)
            box = (left, top, left + _WIDTH * zoom, top + _HEIGHT * zoom)
            part = image.resize((_WIDTH, _HEIGHT), box=box)
            part.save(partial / f"{number}-{cut}.jpg", quality=97, subsampling=0)
    return partial.rename(folder)


def write_table(name, locations, rows):
    """A CSV file of `path` and `label` that goes through the locations again and again."""
    lines = (f"{locations[row % len(locations)]},{row % 1000}\n" for row in range(rows))
    DATA.mkdir(parents=True, exist_ok=True)
    (table := DATA / name).write_text("path,label\n" + "".join(lines))
    return table


def read_table(table):
    """Its rows, for peers."""
    rows = (line.rsplit(",", 1) for line in Path(table).read_text().splitlines()[1:])
    return [(path, int(label)) for path, label in rows]


class Getter:
    """Reads a path, or a URL over a connection that stays open. Each process needs its own."""

    connection = None

    def __call__(self, location):
        from http.client import HTTPConnection

        if not location.startswith("http://"):
            return Path(location).read_bytes()
        host, path = location.removeprefix("http://").split("/", 1)
        self.connection = self.connection or HTTPConnection(host)
        self.connection.request("GET", f"/{path}")
        return self.connection.getresponse().read()
