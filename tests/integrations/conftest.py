import json
import os
import signal
import subprocess
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from integrations.jobs import forks


@pytest.fixture(scope="session")
def launch(tmp_path_factory):
    """Runs Python to its end, or kills it once it has printed `until`, and gives its output.

    It runs in a fork that has the libraries imported, or in a new process of the given `python`.
    None of its processes is left behind, even after a crash.
    """
    logs = tmp_path_factory.mktemp("logs")

    def run(*arguments, crashes=False, until=None, python=None, **variables):
        arguments, log = list(map(str, arguments)), logs / os.urandom(8).hex()
        environment = {**os.environ, "OMP_NUM_THREADS": "1", **variables}
        with log.open("a") as file:
            if python is None:
                process = forks.start(arguments, environment, log)
            else:
                options = {"env": environment, "stdout": file, "stderr": file}
                process = subprocess.Popen([python, *arguments], start_new_session=True, **options)
        status = process.poll if python else lambda: process.exitcode
        try:
            while status() is None and not (until and until in log.read_text()):
                time.sleep(0.02)
        finally:
            kill_with_children(process.pid)
            (process.wait if python else process.join)()
        output = log.read_text()
        assert until in output if until else bool(status()) == crashes, output[-6000:]
        return output

    return run


def kill_with_children(pid):
    with suppress(psutil.NoSuchProcess):  # torchrun's ranks leave its process group.
        parent = psutil.Process(pid)
        for process in [parent, *parent.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
    with suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGKILL)


@pytest.fixture(scope="session")
def on_ranks(launch, tmp_path_factory):
    """Runs each function of a file in `jobs/` on all ranks, and gives their results by rank."""

    def run(job, world_size, **options):
        folder = tmp_path_factory.mktemp(job)
        launch(Path(__file__).with_name("jobs") / "start.py", job, world_size, folder, **options)
        ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(world_size)]
        return {name: [results[name] for results in ranks] for name in ranks[0]}

    return run
