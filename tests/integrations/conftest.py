import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest


@pytest.fixture(scope="session")
def launch():
    """Runs Python to its end, and leaves none of its processes behind, even after a crash."""

    def run(*arguments, crashes=False, python=sys.executable, **variables):
        environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
        process = subprocess.Popen(
            [python, *map(str, arguments)],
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
                with suppress(psutil.NoSuchProcess):  # torchrun's ranks leave its process group.
                    for child in psutil.Process(process.pid).children(recursive=True):
                        with suppress(psutil.NoSuchProcess):
                            child.kill()
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
        assert bool(process.returncode) == crashes, output[-6000:]

    return run


@pytest.fixture(scope="session")
def on_ranks(launch, tmp_path_factory):
    """Runs each function of a file in `jobs/` on all ranks, and gives their results by rank."""

    def run(job, world_size, **options):
        folder = tmp_path_factory.mktemp(job)
        launch(Path(__file__).with_name("jobs") / "start.py", job, world_size, folder, **options)
        ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world_size)]
        return {name: [results[name] for results in ranks] for name in ranks[0]}

    return run
