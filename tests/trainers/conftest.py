import os
import signal
import subprocess
import sys
from contextlib import suppress

import pytest


@pytest.fixture(scope="session")
def launch():
    """Runs Python to its end, and leaves none of its processes behind, even after a crash."""

    def run(*arguments, crashes=False, **variables):
        environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            env=environment,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        with process:
            try:
                output, _ = process.communicate()
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        assert bool(process.returncode) == crashes, output[-6000:]

    return run
