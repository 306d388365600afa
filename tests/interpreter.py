"""Running a program in an interpreter of its own."""

import subprocess
import sys


def start(program):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", f"import feedline as fl\n{program}"], **pipes)
