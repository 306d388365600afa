"""The manual's code runs, the demo runs, and optional libraries stay in their folders."""

import ast
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+ -->\n+)?```python\n((?s:.*?))```")
# A cache that holds tensors or images needs their library to rebuild them.
HOMES = {
    "accelerate": ["integrations"],
    "albumentations": ["media/augment"],
    "av": ["media"],
    "boto3": ["io/stores"],
    "botocore": ["io/stores"],
    "cupy": ["trees"],
    "cv2": ["media/augment"],
    "cykooz_resizer": ["media"],
    "deltalake": ["readers"],
    "fsspec": ["io/stores"],
    "google": ["io/stores"],
    "jax": ["loader", "integrations"],
    "jinja2": ["text"],
    "lance": ["readers"],
    "lightning": ["integrations"],
    "miniaudio": ["media"],
    "orbax": ["integrations"],
    "PIL": ["media", "readers/mds_samples.py", "cache/part_file.py"],
    "pyspark": ["trees/cluster/spark.py"],
    "pytorch_lightning": ["integrations"],
    "ray": ["integrations"],
    "scipy": ["trees"],
    "sentencepiece": ["text"],
    "simplejpeg": ["media"],
    "soundfile": ["media"],
    "soxr": ["media"],
    "tiktoken": ["text"],
    "torch": ["loader", "integrations", "media/augment", "media/seeding.py", "cache/part_file.py"],
    "torchcodec": ["loader"],
    "torchtitan": ["integrations"],
    "torchvision": ["loader", "media/augment"],
    "transformers": ["integrations"],
    "trl": ["integrations"],
    "xgboost": ["trees"],
}


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


def runnable(page):
    blocks = BLOCK.findall(page.read_text())
    return "\n".join(code for excuse, code in blocks if not excuse)


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(runnable, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page_runs(page, tmp_path):
    (tmp_path / "page.py").write_text(f"{runnable(page)}\nprint('the end')")
    assert "the end" in python("page.py", cwd=tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_page_has_valid_code_and_no_dead_link(page):
    for _, code in BLOCK.findall(page.read_text()):
        ast.parse(code)
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_chart_shows_the_figures_of_its_page():
    draw = runpy.run_path(ROOT / "benchmarks/chart.py")["chart"]
    page, chart = (ROOT / f"docs/performance.{kind}" for kind in ("md", "svg"))
    assert chart.read_text("utf-8") == draw(page.read_text("utf-8"))


@pytest.mark.slow
def test_the_demo_says_when_it_is_offline_and_still_resumes(tmp_path):
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    output = python(ROOT / "examples/demo.py", env=offline)
    assert "cannot be downloaded" in output
    assert "match the unbroken run" in output


def test_importing_feedline_loads_no_optional_or_slow_library():
    loaded = python("-c", "import sys, feedline; print(*sys.modules)").split()
    assert not {*HOMES, "awkward", "huggingface_hub", "pandas", "rich", "typer"} & set(loaded)


def test_an_optional_library_is_imported_in_its_own_folder_only():
    package = ROOT / "src/feedline"
    imports = re.compile(r"""(?:^\s*import |^\s*from |require\(\s*"|import_module\(")(\w+)""", re.M)
    strays = [
        (str(path.relative_to(package)), name)
        for path in package.rglob("*.py")
        for name in imports.findall(path.read_text())
        if name in HOMES and not any(path.is_relative_to(package / home) for home in HOMES[name])
    ]
    assert strays == []
