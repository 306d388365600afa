"""`docs/api.md` has every public name and argument, with the defaults that the code has."""

import dataclasses
import inspect
import re
from importlib import import_module
from pathlib import Path
from typing import get_args

import pytest

import feedline as fl
from feedline import ext, testing
from feedline.media.audio.step import AUDIO, AudioOptions
from feedline.media.image.options import IMAGE, ImageOptions
from feedline.media.options import MEDIA, MediaOptions
from feedline.media.video.options import VIDEO, VideoOptions

PAGE = (Path(__file__).parents[1] / "docs/api.md").read_text()
SPANS = re.findall(r"`([^`\n]+)`", PAGE)
OPTIONS = {MediaOptions: MEDIA, ImageOptions: IMAGE, AudioOptions: AUDIO, VideoOptions: VIDEO}
REQUIRED = inspect.Parameter.empty
MADE_BY_USERS = {fl.Loader, fl.Pad, fl.Schedule, fl.Scale, fl.Categories, fl.Log1p, fl.Hash}
MADE_BY_USERS |= {fl.Stack, ext.Shard, ext.Columns, ext.BadRow}
"""Other classes come from a function, so that their constructors are internal."""
INTERNAL = {
    "Model.layout",
    "accelerate.PreparedLoader",
    "ray.RayExecutor",
    "ray.connect",
    "ray.to_ray",
    "torch.CheckpointGuard",
    "torch.Snapshot",
    "torch.check_world_size",
    "torch.gathered",
    "transformers.BaseTrainer",
    "transformers.FeedlinePosition",
}


def members(kind):
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    names = {*vars(kind), *(field.name for field in fields)}
    return {
        f"{kind.__name__}.{name}": getattr(kind, name, None) for name in names if name[0] != "_"
    }


def exported(module, prefix):
    found = {}
    for name in module.__all__:
        thing = getattr(module, name)
        is_called = inspect.isfunction(thing) or thing in MADE_BY_USERS
        found[f"{prefix}.{name}"] = thing if is_called else None
        found |= members(thing) if inspect.isclass(thing) else {}
    return found


def integrated(name):
    """A framework's hooks are the framework's to document, so methods are left out."""
    module = import_module(f"feedline.integrations.{name}")
    return {
        f"{name}.{key}": thing
        for key, thing in vars(module).items()
        if key[0] != "_" and callable(thing) and thing.__module__ == module.__name__
    }


def arguments(function):
    """Each argument's default, by name."""
    found = {}
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.VAR_KEYWORD:
            for unpacked in get_args(parameter.annotation):
                found |= OPTIONS[unpacked]
        elif name not in ("self", "more"):
            found[name] = parameter.default
    return found


def documented_arguments(name):
    """Those in the first column of the table below the name's heading."""
    entry = PAGE.partition(f"# `{name}`\n")[2].partition("\n#")[0]
    table = entry.partition("| Argument |")[2].partition("\n\n")[0]
    pairs = re.findall(r"(?m)^\| `\*?(\w+)(?:=(.*?))?` \|", table)
    return {key: eval(default) if default else REQUIRED for key, default in pairs if key != "more"}


def check(public):
    assert public
    named = {span.partition("(")[0] for span in SPANS}
    assert sorted(public.keys() - INTERNAL - named) == []
    for name, thing in public.items():
        if name not in INTERNAL and callable(thing):
            assert documented_arguments(name) == arguments(thing), name


def test_the_page_has_all_of_feedline():
    check(exported(fl, "fl"))


def test_the_page_has_all_of_trees():
    check(exported(fl.trees, "fl.trees"))


def test_the_page_has_all_that_extensions_use():
    public = exported(ext, "ext") | exported(testing, "testing")
    # The fields of these are the arguments of their constructors.
    records = ("Shard.", "Columns.", "BadRow.")
    check({name: thing for name, thing in public.items() if not name.startswith(records)})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["accelerate", "lightning", "orbax", "ray", "torch", "transformers", "trl"]
)
def test_the_page_has_all_of_an_integration(name):
    check(integrated(name))


def test_the_page_names_nothing_that_is_gone():
    public = exported(fl, "fl") | exported(fl.trees, "fl.trees")
    owners = {name.partition(".")[0] for name in public}
    named = {span.partition("(")[0] for span in SPANS if "." in span}
    ours = {name for name in named if name.partition(".")[0] in owners}
    of_instances = {"Loader.pipeline", "Model.booster", "Model.history"}
    assert ours - public.keys() == {"fl.__version__", "fl.trees", *of_instances}
