"""Draws the pictures of docs/concepts/. The numbers in them come from running feedline.

python tools/figures.py
"""

import json
import tempfile
from pathlib import Path

import feedline as fl

ROOT = Path(__file__).resolve().parents[1]
BLUE, ORANGE, GREEN, PURPLE, PLAIN = "#cfe5ff", "#ffe0b8", "#c9efd2", "#e8d9ff", "#f6f8fa"
COLORS, GRAY, RED = [BLUE, ORANGE, GREEN, PURPLE], "#59636e", "#cf222e"
WIDTH, LEFT, CELL, GAP = 760, 190, 38, 22


class Figure:
    def __init__(self, title, height):
        self.parts = [
            f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" '
            'font-family="sans-serif" font-size="14" text-anchor="middle" fill="#1f2328">',
            f"<title>{title}</title>",
            f'<rect width="{WIDTH}" height="{height}" rx="8" fill="#fff"/>',
        ]

    def text(self, x, y, words, style=""):
        self.parts.append(f'<text x="{x:g}" y="{y}"{style and " "}{style}>{words}</text>')

    def note(self, x, y, words, color=GRAY):
        self.text(x, y, words, f'fill="{color}" font-size="13"')

    def heading(self, y, words):
        self.text(20, y, words, 'text-anchor="start" font-weight="bold"')

    def cell(self, x, y, number, color):
        """None for a row that is not delivered."""
        look = f'fill="{color}"' if color else 'fill="none" stroke-dasharray="3 3"'
        self.parts.append(
            f'<rect x="{x}" y="{y}" width="{CELL - 3}" height="32" rx="4" stroke="#8c959f" {look}/>'
        )
        self.text(x + CELL / 2 - 1.5, y + 21, number, "" if color else 'fill="#8c959f"')

    def row(self, y, label, numbers, color_of, group, names=()):
        """The numbers in groups, with a name above each. None leaves a place empty."""
        self.text(20, y + 21, label, 'text-anchor="start"')
        for place, number in enumerate(numbers):
            if number is not None:
                self.cell(x_of(place, group), y, number, color_of(number))
        for index, name in enumerate(names):
            self.note(x_of(index * group, group) + group * CELL / 2, y - 8, name)

    def mark(self, x, top, bottom):
        style = f'stroke="{RED}" stroke-width="2" stroke-dasharray="5 4"'
        self.parts.append(f'<path d="M{x:g} {top}V{bottom}" {style}/>')

    def svg(self):
        return "\n".join([*self.parts, "</svg>\n"])


def x_of(place, group):
    return LEFT + place * CELL + place // group * GAP


def numbered(name, count, first=0):
    return [f"{name} {number}" for number in range(first, first + count)]


def numbers_of(loader, steps=None):
    batches = zip(range(steps or len(loader)), loader, strict=False)
    return [number for _, batch in batches for number in batch["n"].tolist()]


def only(stream, kept):
    return [number if number in kept else None for number in stream]


def from_files():
    """A dozen numbers in four files, shuffled in windows of four."""
    with tempfile.TemporaryDirectory() as folder:
        for file in range(4):
            lines = (json.dumps({"n": 3 * file + row}) + "\n" for row in range(3))
            Path(folder, f"part-{file}.jsonl").write_text("".join(lines))
        return [row["n"] for row in fl.read(f"{folder}/part-*.jsonl").shuffle(4).rows()]


def by_file(number):
    return COLORS[number // 3]


def stream():
    figure = Figure("One stream, divided among two ranks and among three", 420)
    numbers = fl.source({"n": list(range(12))}).shuffle()
    rows = [row["n"] for row in numbers.rows()]
    for top, world_size, name in ((30, 2, "Two"), (218, 3, "Three")):
        figure.heading(top, f"{name} ranks")
        step = 2 * world_size
        steps = numbered("training step", 12 // step)
        figure.row(top + 14, "The stream", rows, lambda _: PLAIN, step, steps)
        for rank in range(world_size):
            own = numbers_of(fl.Loader(numbers, 2, rank=rank, world_size=world_size))
            y = top + 62 + 40 * rank
            figure.row(y, f"Rank {rank}", only(rows, own), lambda _, r=rank: COLORS[r], step)
    return figure


def shuffle():
    figure, rows = (
        Figure("A shuffle reads many places, and permutes each window", 270),
        from_files(),
    )
    windows = [number for start in range(0, 12, 4) for number in sorted(rows[start : start + 4])]
    figure.row(40, "On disk", range(12), by_file, 3, numbered("file", 4))
    figure.row(126, "1. Read four places", windows, by_file, 4, numbered("window", 3))
    figure.row(212, "2. Permute each window", rows, by_file, 4, numbered("window", 3))
    return figure


def lanes():
    figure = Figure("Four lanes take turns, and each rank runs two of them", 310)
    numbers = fl.source({"n": list(range(12))}).repeat()
    rows = numbers_of(fl.Loader(numbers, 4, lanes=4), 3)
    shards = [number for lane in range(4) for number in rows[lane::4]]
    figure.row(40, "The source", shards, by_file, 3, numbered("lane", 4))
    figure.row(126, "The stream", rows, by_file, 4, numbered("training step", 3))
    for rank in range(2):
        own = numbers_of(fl.Loader(numbers, 2, lanes=4, rank=rank, world_size=2), 3)
        first, second = sorted({rows.index(number) % 4 for number in own})
        label = f"Rank {rank}: lanes {first} and {second}"
        figure.row(186 + 40 * rank, label, only(rows, own), by_file, 4)
    figure.note(LEFT + 250, 290, "A rank never reads or tokenizes the other lanes.")
    return figure


def resume():
    figure, rows = Figure("A resume reads one window again, and skips two rows", 230), from_files()
    before, after = rows[:6], rows[6:]
    figure.row(40, "The first run", rows, lambda n: BLUE * (n in before), 4, numbered("window", 3))
    again = only(rows, rows[4:])
    names = ["not read again", "read and permuted again", ""]
    figure.row(156, "The resumed run", again, lambda n: GREEN * (n in after), 4, names)
    figure.mark(x_of(6, 4) - 1.5, 36, 90)
    figure.note(x_of(6, 4), 105, "the state: window 1, after 2 rows", RED)
    figure.note(x_of(5, 4), 208, "skipped")
    figure.note(x_of(9, 4) - GAP / 2, 208, "delivered, on any number of ranks")
    return figure


PAGES = {
    f"docs/concepts/{draw.__name__}.svg": lambda draw=draw: draw().svg()
    for draw in (stream, shuffle, lanes, resume)
}

if __name__ == "__main__":
    for path, figure in PAGES.items():
        (ROOT / path).write_text(figure(), "utf-8")
