"""Runs the examples of a page of the manual, and compares what they print with what it shows.

A page's `python` and `console` blocks run in order, as one program in an empty folder. What a
`python` block prints, feedline's warnings included, stands in the "Output" block after it. In a
`console` block it stands below each `$` command. In both, `...` matches any text. A block after
`<!-- not run: REASON -->` is left out.

    python tests/manual.py [--update] PAGE ...

With `--update`, output that differs is written into the page.
"""

import argparse
import doctest
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from offline import stay_local

ROOT = Path(__file__).resolve().parents[1]
OUTPUT = '\n```text title="Output"\n'
BLOCK = re.compile(
    r"^(?P<excuse><!-- not run: [^\n]+ -->\n+)?"
    r"```(?P<language>python|console)\b[^\n]*\n(?P<code>.*?)^```\n"
    rf"(?P<frame>{re.escape(OUTPUT)}(?P<shown>.*?)^```\n)?",
    re.MULTILINE | re.DOTALL,
)
COMMAND = re.compile(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", re.MULTILINE)
PRELUDE = """\
import subprocess as _subprocess, warnings as _warnings
def _show(message, category, *place, usual=_warnings.showwarning):
    if category.__name__ == "FeedlineWarning":
        print(f"FeedlineWarning: {message}")
    else:
        usual(message, category, *place)
_warnings.showwarning = _show
"""
NEXT = '\nprint(end="\\0", flush=True)\n'


class Example(NamedTuple):
    line: int
    code: str
    shown: str
    place: tuple[int, int]
    """Where the page has the output, or would have it."""
    is_command: bool

    def shows(self, printed):
        flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
        return doctest.OutputChecker().check_output(self.shown, printed, flags)


def examples(text):
    for block in BLOCK.finditer(text):
        if block["excuse"]:
            continue
        line = text.count("\n", 0, block.start()) + 1
        if block["language"] == "python":
            place = block.span("frame") if block["frame"] else (block.end(), block.end())
            yield Example(line, block["code"], block["shown"] or "", place, False)
            continue
        for command in COMMAND.finditer(text, *block.span("code")):
            code = f"_subprocess.run({command[1]!r}, shell=True, stderr=_subprocess.STDOUT)"
            yield Example(line, code, command[2], command.span(2), True)


def differences(page):
    """Each example that prints something other than the page shows, with what it prints."""
    found = list(examples(page.read_text("utf-8")))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    with tempfile.TemporaryDirectory() as folder:
        program = PRELUDE + "".join(example.code + NEXT for example in found)
        Path(folder, "page.py").write_text(program, "utf-8")
        done = subprocess.run(
            [sys.executable, "page.py"],
            cwd=folder,
            env=os.environ | {"PATH": path, "COLUMNS": "100"},
            capture_output=True,
            encoding="utf-8",
        )
    outputs = done.stdout.replace(os.path.realpath(folder), "/project").split("\0")
    if len(outputs) <= len(found) or done.returncode:
        line = found[min(len(outputs), len(found)) - 1].line
        raise AssertionError(f"{page}:{line} failed:\n{done.stderr[-3000:]}")
    pairs = zip(found, outputs, strict=False)
    return [(example, printed) for example, printed in pairs if not example.shows(printed)]


def report(page, different):
    return "\n".join(
        f"{page}:{example.line} shows:\n{example.shown}\nbut prints:\n{printed}"
        for example, printed in different
    )


def update(page, different):
    text = page.read_text("utf-8")
    for example, printed in reversed(different):
        output = "".join(f"{line.rstrip()}\n" for line in printed.rstrip().splitlines())
        if output and not example.is_command:
            output = f"{OUTPUT}{output}```\n"
        text = text[: example.place[0]] + output + text[example.place[1] :]
    page.write_text(text, "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("pages", nargs="+", type=Path)
    parser.add_argument("--update", action="store_true")
    options = parser.parse_args()
    stay_local()
    failed = False
    for page in options.pages:
        if different := differences(page):
            print(report(page, different))
            failed = not options.update
            if options.update:
                update(page, different)
    sys.exit(failed)
