"""The demo runs, and optional libraries stay in their folders."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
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
