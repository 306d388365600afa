"""The manual's examples print what it shows, and its links lead somewhere."""

import ast
import re
import runpy
import subprocess
import sys

import manual
import pytest
from manual import ROOT

MANUAL = sorted(ROOT.glob("docs/**/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *MANUAL]
WITH_EXAMPLES = [page for page in PAGES if any(manual.examples(page.read_text("utf-8")))]


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.slow
@pytest.mark.parametrize("page", WITH_EXAMPLES, ids=name_of)
def test_the_examples_of_a_page_print_what_it_shows(page):
    assert manual.report(page, manual.differences(page)) == ""


def test_wrong_and_missing_output_is_found_and_can_be_updated(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        f"```python\nprint(1, 2)\n```\n{manual.OUTPUT}1 ...\n```\n"
        f"```python\nprint(3)\n```\n{manual.OUTPUT}4\n```\n"
        "```python\nprint(5)\n```\n"
        "```console\n$ echo 6\n6\n$ echo 7\n8\n```\n"
    )
    different = manual.differences(page)
    assert [printed for _, printed in different] == ["3\n", "5\n", "7\n"]
    manual.update(page, different)
    assert manual.differences(page) == []


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_page_has_valid_code_and_no_dead_link(page):
    text = page.read_text("utf-8")
    for block in manual.BLOCK.finditer(text):
        if block["language"] == "python":
            ast.parse(block["code"])
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text("utf-8"), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]
            assert anchor in anchors, f"{target}#{anchor}"


@pytest.mark.parametrize("tool", ["reference", "figures"])
def test_what_a_tool_writes_is_up_to_date(tool):
    for path, contents in runpy.run_path(ROOT / f"tools/{tool}.py")["PAGES"].items():
        assert (ROOT / path).read_text("utf-8") == contents(), "Run `make docs`."


@pytest.mark.slow
def test_the_site_builds_with_every_page_and_link():
    for command in (["tools/site_pages.py"], ["-m", "zensical", "build", "--clean"]):
        done = subprocess.run([sys.executable, *command], cwd=ROOT, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    home = (ROOT / "site/index.html").read_text("utf-8")
    menu = re.findall(r'href="(?:\./)?([^"]+)" class="md-nav__link', home)
    pages = {str(page.relative_to(ROOT / "docs").with_suffix(".html")) for page in MANUAL}
    assert pages - set(menu) == set()


def test_the_internals_name_only_files_that_exist():
    files = [f"/{path.relative_to(ROOT)}" for path in ROOT.glob("[st]*/**/*.py")]
    for page in [ROOT / "docs/architecture.md", *ROOT.glob("docs/internals/*.md")]:
        for name in re.findall(r"`([\w/]+\.py)`", page.read_text("utf-8")):
            assert any(file.endswith(f"/{name}") for file in files), f"{page.name}: {name}"


def test_the_chart_shows_the_figures_of_its_page():
    draw = runpy.run_path(ROOT / "benchmarks/chart.py")["chart"]
    page, chart = (ROOT / f"docs/performance.{kind}" for kind in ("md", "svg"))
    assert chart.read_text("utf-8") == draw(page.read_text("utf-8"))
