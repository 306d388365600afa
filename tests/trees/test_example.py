import re
import runpy
from pathlib import Path


def test_the_example_learns_the_fares(tmp_path, capsys):
    runpy.run_path(str(Path(__file__).parents[2] / "examples/trees.py"))["main"](tmp_path, None)
    printed = capsys.readouterr().out
    assert float(re.search(r"RMSE (\S+)", printed)[1]) < 1.5  # The noise alone is 1.
    assert printed.count("predicted") == 3
