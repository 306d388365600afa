"""Programs that run in forks of one process, which has imported their libraries and done no more.

Importing those takes far longer than a tiny job does. The processes, their collectives and their
deaths are as real as those of new interpreters.
"""

import gc
import multiprocessing
import os
import runpy
import sys
from multiprocessing import forkserver
from unittest import mock

LIBRARIES = [
    "pytest",
    "feedline",
    "torch._dynamo",  # An optimiser imports it.
    "torch.distributed.checkpoint.state_dict",
    "torch.distributed.run",
    "lightning",
    "transformers.models.llama.modeling_llama",
    "transformers.trainer",
    "trl.trainer.dpo_trainer",
    "trl.trainer.sft_trainer",
    "orbax.checkpoint.v1",
]
"""One that is not installed is passed over."""


def start(arguments, environment, log):
    """Starts what `python *arguments` would, in a session of its own. It prints to `log`."""
    forkserver.set_forkserver_preload(LIBRARIES)
    with mock.patch.dict(os.environ, environment):  # Libraries read some as they are imported.
        forkserver.ensure_running()
    process = multiprocessing.get_context("forkserver").Process(
        target=_run, args=(arguments, environment, log)
    )
    process.start()
    return process


def _run(arguments, environment, log):
    os.setsid()
    gc.freeze()  # A collection would touch, and so copy, all that the libraries have made.
    multiprocessing.set_start_method(None, force=True)
    os.environ.clear()
    os.environ.update(environment)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.path[:0] = [os.path.dirname(each) for each in arguments if each.endswith(".py")]
    if arguments[0] == "-m":
        sys.argv = arguments[1:]
        runpy.run_module(arguments[1], run_name="__main__", alter_sys=True)
    elif arguments[0] == "-c":
        exec(arguments[1], {"__name__": "__main__"})
    else:
        sys.argv = arguments
        runpy.run_path(arguments[0], run_name="__main__")
