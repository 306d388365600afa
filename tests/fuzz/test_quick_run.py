import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="the caps on memory and time need Linux")
def test_a_few_damaged_files_of_each_kind_are_refused_or_read_rightly():
    """In a new interpreter, since one with the threads of other tests cannot fork safely."""
    command = [sys.executable, Path(__file__).with_name("run.py"), "--cases", "5"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "tar-pax: 5 cases, 0 failed" in done.stdout
