"""Gathers the site's pages in build/docs/: docs/, the README, the changelog and the examples.

Links are written as they work in a checkout, so those to and from a file outside docs/ are changed.

python tools/site_pages.py
"""

import os
import re
import shutil
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PLACES = {
    **{path: path.relative_to(ROOT / "docs") for path in ROOT.glob("docs/**/*.*")},
    **{path: path.relative_to(ROOT).with_suffix(".md") for path in ROOT.glob("examples/**/*.py")},
    ROOT / "README.md": Path("index.md"),
    ROOT / "CHANGELOG.md": Path("changelog.md"),
    ROOT / "CONTRIBUTING.md": Path("contributing.md"),
}
"""Each file's place in the site."""


def page_of(path):
    def moved(link):
        target = PLACES[(path.parent / link[1]).resolve()]
        return f"]({os.path.relpath(target, PLACES[path].parent)}"

    text = path.read_text("utf-8")
    if path.suffix == ".py":
        return f"# {path.relative_to(ROOT)}\n\n````python\n{text}````\n"
    return re.sub(r"\]\((?!http)([\w./-]+\.(?:md|py|svg))", moved, text)


if __name__ == "__main__":
    folder = ROOT / "build/docs"
    shutil.rmtree(folder, ignore_errors=True)
    for path, place in PLACES.items():
        (folder / place).parent.mkdir(parents=True, exist_ok=True)
        (folder / place).write_text(page_of(path), "utf-8")
