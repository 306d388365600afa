"""The release's public names, as `docs/api.md` and `docs/cli.md` listed them."""

import contextlib
import inspect
import io
import os
import re
import runpy
import sys
from pkgutil import resolve_name
from unittest import mock

_MEMBERS = {
    "feedline:": "read source sample round_robin concat zip Loader Origin Scale Categories",
    "feedline:Pipeline.": """map filter flat_map map_batches select rename shuffle take skip repeat
        split batch_by_length tokenize pack read_bytes decode_image decode_audio rows count fit
        cache write_parquet to_ray explain""",
    "feedline:Loader.": """__iter__ __len__ __enter__ state_dict load_state_dict set_epoch seek peek
        origin stats close""",
    "feedline:Stats.": "total as_dict",
    "feedline:Encoder.": "__call__ save load",
    "feedline.trees:": "train matrix Batch",
    "feedline.trees:Model.": "__call__ save load",
    "feedline.trees:Builder.": "check claims array empty host build",
    "feedline.trees:Batch.": "take concat arguments",
    "feedline.integrations.torch:": "gather_state",
    "feedline.integrations.lightning:": "DataModule",
    "feedline.integrations.transformers:": "Trainer",
    "feedline.integrations.accelerate:": "prepare",
    "feedline.integrations.accelerate:PreparedLoader.": "set_epoch state_dict load_state_dict",
    "feedline.integrations.ray:": "executor",
}
CALLABLES = [owner + name for owner, names in _MEMBERS.items() for name in names.split()]
COMMANDS = ["", "peek", "check", "bench"]


def parameters(name):
    """The name, the kind and the default of each. Defaults are given by their `repr`."""
    with contextlib.redirect_stderr(io.StringIO()):
        found = inspect.signature(resolve_name(name)).parameters.values()
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in found
        if each.name != "self"
    ]


def command(*arguments):
    """The status and the output of `python -m feedline`, without the cost of a process."""
    output, status = io.StringIO(), 0
    with (
        mock.patch.object(sys, "argv", ["feedline", *map(str, arguments)]),
        mock.patch.dict(os.environ, COLUMNS="200"),
        contextlib.redirect_stdout(output),
    ):
        try:
            runpy.run_module("feedline", run_name="__main__")
        except SystemExit as end:
            status = end.code or 0
    return status, output.getvalue()


def flags(name):
    """Each flag in a command's help, with its default if it shows one."""
    text = re.sub(r"\x1b\[[\d;]*m", "", command(*name.split(), "--help")[1])
    found = {}
    for spellings, rest in re.findall(r"^\W ((?:-[\w-]+ +)+)(.*)", text, re.MULTILINE):
        default = re.search(r"\[default: \(?(.*?)\)?\]", rest)
        found |= dict.fromkeys(spellings.split(), default and default[1])
    return found
