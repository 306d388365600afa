"""MkDocs hooks that bring the README, the changelog and the examples into the site.

They lie outside docs/, where MkDocs does not look. Links are written as they work in a checkout.
"""

import os
import re
from pathlib import Path

from mkdocs.structure.files import File

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
OUTSIDE = {
    ROOT / "README.md": "index.md",
    **{ROOT / name: name.lower() for name in ("CHANGELOG.md", "CONTRIBUTING.md")},
    **{
        path: f"{path.relative_to(ROOT).with_suffix('.md')}"
        for path in ROOT.glob("examples/**/*.py")
    },
}
"""Each file's page in the site."""


def on_files(files, config):
    for path, page in OUTSIDE.items():
        text = path.read_text("utf-8")
        if path.suffix == ".py":
            text = f"# {path.relative_to(ROOT)}\n\n````python\n{text}````\n"
        files.append(File.generated(config, page, content=text))
    return files


def on_page_markdown(markdown, page, **_):
    here = DOCS / page.file.src_uri
    written = next((path for path, name in OUTSIDE.items() if name == page.file.src_uri), here)

    def moved(link):
        target = (written.parent / link[1]).resolve()
        target = DOCS / OUTSIDE[target] if target in OUTSIDE else target
        return f"]({os.path.relpath(target, here.parent)}"

    if written.suffix == ".py":
        return markdown
    return re.sub(r"\]\((?!http)([\w./-]+\.(?:md|py|svg))", moved, markdown)
