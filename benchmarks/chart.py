"""Draws docs/performance.svg from the first table of docs/performance.md."""

import math
import re
from html import escape
from pathlib import Path

PAGE = Path(__file__).resolve().parents[1] / "docs/performance.md"
TICKS = (0.5, 1, 2, 4, 8, 16, 32, 64)
LEFT, DOUBLING, TOP, LINE = 480, 50, 48, 22


def ratios(page):
    """Each row's job, peer and ratio. A row without a job has that of the row above."""
    job = ""
    for line in re.search(r"(?:^\|.*\n)+", page, re.MULTILINE)[0].splitlines()[2:]:
        cells = [cell.strip().replace("`", "") for cell in line.strip("|").split("|")]
        job = cells[0] or job
        yield job, cells[1], float(cells[-1])


def across(ratio):
    return round(LEFT + DOUBLING * math.log2(ratio / TICKS[0]))


def text(x, y, words, anchor="start", weight="normal"):
    style = f'text-anchor="{anchor}" font-weight="{weight}"'
    return f'<text x="{x}" y="{y}" {style}>{escape(words)}</text>'


def chart(page):
    rows = list(ratios(page))
    width, height = across(TICKS[-1]) + 40, TOP + LINE * len(rows) + 8
    shapes = [f'<rect width="{width}" height="{height}" fill="white"/>']
    shapes.append(text(12, 20, "feedline's speed over each peer's, on 2 cores", weight="bold"))
    for tick in TICKS:
        colour = "#444" if tick == 1 else "#ddd"
        shapes.append(f'<path d="M{across(tick)} {TOP - 4}V{height - 8}" stroke="{colour}"/>')
        shapes.append(text(across(tick), TOP - 10, f"{tick:g}\N{MULTIPLICATION SIGN}", "middle"))
    for number, (job, peer, ratio) in enumerate(rows):
        y, (start, end) = TOP + LINE * number, sorted((across(1), across(ratio)))
        if not number or job != rows[number - 1][0]:
            shapes.append(text(12, y + 14, job, weight="bold"))
        colour = "#2b6cb0" if ratio >= 1 else "#c05621"
        size = f'width="{max(1, end - start)}" height="14"'
        shapes.append(f'<rect x="{start}" y="{y + 3}" {size} fill="{colour}"/>')
        shapes += [text(LEFT - 8, y + 14, peer, "end"), text(end + 5, y + 14, f"{ratio:g}")]
    frame = f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    PAGE.with_suffix(".svg").write_text(chart(PAGE.read_text()), "utf-8")
