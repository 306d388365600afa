"""Writes docs/api.md from the docstrings, and the flags in docs/cli.md from the commands' help.

The pages are committed, so that they can be read without building the site. A test fails if they
are out of date.

python tools/reference.py
"""

import re
import textwrap
from functools import cache
from pathlib import Path

import griffe
import typer

from feedline.cli import app
from feedline.media.audio.step import AUDIO
from feedline.media.image.options import IMAGE
from feedline.media.options import MEDIA
from feedline.media.video.options import VIDEO

ROOT = Path(__file__).resolve().parents[1]
HEAD = """\
<!-- Written by tools/reference.py. Edit the docstrings, and run `make docs`. -->

# API reference

This page has every public name, as it is spelled after `import feedline as fl`. Names that are not
here are internal. `fl.__version__` is the release. Arguments after `*` are given by keyword.
"""
SECTIONS = {
    "Sources": (
        "See [places](reference/places.md), [formats](reference/formats.md) and "
        "[Python sources](reference/sources.md).",
        "read source",
    ),
    "Mixes": ("See [Mixing](concepts/mixing.md).", "sample Schedule round_robin concat zip"),
    "Pipeline": ("The [quickstart](quickstart.md) builds one, step by step.", "Pipeline"),
    "Loader": ("See [Configuration](configuration.md).", "Loader Pad Stats Origin SourceRow"),
    "Encoders": (
        "See the guides to [trees](guides/trees.md) and [recommenders](guides/recommenders.md).",
        "Scale Categories Log1p Hash Stack Encoder",
    ),
    "Trees": (
        "`fl.trees` needs the extra `trees`. See [Gradient-boosted trees](guides/trees.md).",
        "trees.train trees.matrix trees.Model trees.Share trees.Builder trees.Settings trees.Batch",
    ),
    "Integrations": (
        "Import each from its module, as in `from feedline.integrations.lightning import "
        "DataModule`. See [Trainers](guides/trainers.md).",
        """integrations.torch.gather_state integrations.torch.check_digests
        integrations.lightning.DataModule integrations.transformers.Trainer
        integrations.transformers.Seq2SeqTrainer integrations.trl.SFTTrainer
        integrations.trl.DPOTrainer integrations.torchtitan.DataLoader
        integrations.orbax.Checkpointable integrations.accelerate.prepare
        integrations.accelerate.PreparedLoader integrations.ray.executor""",
    ),
    "Extensions": (
        "These follow `from feedline import ext, testing`. See "
        "[Extending feedline](guides/extending.md).",
        """ext.Format ext.Source ext.Shard ext.Decoder ext.register ext.Rows ext.Columns ext.BadRow
        ext.File ext.Folder testing.check_contract""",
    ),
    "Errors": (
        "[Troubleshooting](troubleshooting.md) lists the usual causes.",
        """FeedlineError ArgumentError NotFoundError DataError StorageError DeniedError StateError
        WorkerError LengthError MissingExtraError FeedlineWarning""",
    ),
}
INTERNAL = {"Model.layout", "Checkpointable.save", "Checkpointable.load", "Config.to_dict"}
"""Members that only feedline or a framework uses."""
OPTIONS = {"MediaOptions": MEDIA, "ImageOptions": IMAGE, "AudioOptions": AUDIO}
OPTIONS |= {"VideoOptions": VIDEO}
SPECIAL_METHODS = {"__iter__": "iter(loader)", "__len__": "len(loader)"}
MOST_KEYWORDS_IN_A_SIGNATURE = 4


@cache
def package():
    """Read from the source, since no environment can import all of the integrations."""
    return griffe.load("feedline", search_paths=[ROOT / "src"], docstring_parser="google")


def public_paths():
    return [path for _, paths in SECTIONS.values() for path in paths.split()]


def title_of(path):
    if path.startswith(("ext.", "testing.", "integrations.")):
        return path.removeprefix("integrations.")
    return f"fl.{path}"


def sections(thing, kind):
    parsed = thing.docstring.parsed if thing.docstring else []
    return [section.value for section in parsed if section.kind.value == kind]


def described(thing, kind):
    return {each.name: each.description for value in sections(thing, kind) for each in value}


def table(heading, rows):
    cells = ((f"`{name}`", " ".join(text.split())) for name, text in rows)
    lines = [" | ".join(cell.replace("|", "\\|") for cell in row) for row in cells]
    return "\n".join([f"| {heading} | Meaning |", "|---|---|", *(f"| {each} |" for each in lines)])


def default_of(parameter):
    """As a user would write it, and not by the name of an internal constant."""
    default = parameter.default
    while isinstance(default, griffe.ExprName | griffe.ExprAttribute):
        default = package()[default.canonical_path.removeprefix("feedline.")].value
    written = str(default).replace("'", '"')
    return written.replace(" << 20", " * 2**20").replace(" << 30", " * 2**30")


def keyword_options(parameter, name):
    """The keys of the TypedDict that `**options` unpacks. The common ones are described once."""
    kind = package()[parameter.annotation.slice.canonical_path.removeprefix("feedline.")]
    for key, default in OPTIONS[kind.name].items():
        text = kind.all_members[key].docstring.value
        if key in MEDIA and name != "Pipeline.read_bytes":
            text = "As for [`read_bytes`](#pipelineread_bytes)."
        yield f"{key}={default!r}".replace("'", '"'), text


def call(name, thing):
    """The signature, and the table of arguments."""
    texts, positional, keywords, rows = described(thing, "parameters"), [], [], []
    for parameter in thing.parameters:
        if parameter.name in ("self", "cls", "_"):
            continue
        kind = parameter.kind.name
        if kind == "var_keyword" and str(parameter.annotation).startswith("Unpack["):
            options = list(keyword_options(parameter, name))
            keywords, rows = keywords + [written for written, _ in options], rows + options
            continue
        written = {"var_positional": "*", "var_keyword": "**"}.get(kind, "") + parameter.name
        if (text := texts.get(written) or texts.get(parameter.name)) is None:
            raise ValueError(f"The docstring of {name} lacks the argument {written}.")
        if parameter.default is not None and not kind.startswith("var_"):
            written += f"={default_of(parameter)}"
        (keywords if kind in ("keyword_only", "var_keyword") else positional).append(written)
        rows.append((written, text))
    if len(keywords) > MOST_KEYWORDS_IN_A_SIGNATURE:
        keywords = ["..."]
    starred = any(each.startswith("*") for each in positional + keywords[:1])
    star = ["*"] if keywords and not starred else []
    signature = f"{name}({', '.join(positional + star + keywords)})"
    signature = textwrap.fill(signature, 96, subsequent_indent="    ")
    return f"```py\n{signature}\n```", table("Argument", rows) if rows else ""


def members(kind):
    """A framework's hooks are the framework's to document, so members without a text are out."""
    for name, member in kind.members.items():
        hidden = name.startswith("_") and not (kind.name == "Loader" and name in SPECIAL_METHODS)
        if member.is_alias or hidden or f"{kind.name}.{name}" in INTERNAL:
            continue
        if member.docstring:
            yield member


def entry(name, thing, level):
    thing = thing.final_target if thing.is_alias else thing
    if not thing.docstring:
        raise ValueError(f"{name} has no docstring.")
    parts = [f"{'#' * level} `{name}`"]
    signature = arguments = ""
    # A class whose docstring has no arguments is made by feedline, and not by its users.
    if (thing.is_function and "(" not in name) or sections(thing, "parameters"):
        signature, arguments = call(name, thing)
    parts += [signature, *sections(thing, "text"), arguments]
    for kind in ("returns", "yields"):
        for value in sections(thing, kind):
            text = " ".join(each.description for each in value)
            parts.append(f"**{kind.capitalize()}:** {text}")
    for error, text in (
        (e.annotation, e.description) for v in sections(thing, "raises") for e in v
    ):
        parts.append(f"**Raises** `{error}`: {text}")
    inner = list(members(thing)) if thing.is_class else []
    values = described(thing, "attributes")
    values |= {m.name: m.docstring.value for m in inner if m.is_attribute and not is_long(m)}
    if values:
        parts.append(table("Attribute", ((f"{thing.name}.{n}", t) for n, t in values.items())))
    for example in sections(thing, "admonition"):
        words, _, code = example.description.partition(">>>")
        parts += [words.strip(), f"```pycon\n>>>{code}\n```"]
    for member in inner:
        if member.name not in values:
            title = SPECIAL_METHODS.get(member.name, f"{thing.name}.{member.name}")
            parts.append(entry(title, member, level + 1))
    return "\n\n".join(filter(None, parts))


def is_long(attribute):
    return "\n\n" in attribute.docstring.value


def api_page():
    links = " · ".join(f"[{title}](#{title.lower()})" for title in SECTIONS)
    parts = [HEAD.rstrip(), links]
    for title, (introduction, paths) in SECTIONS.items():
        parts += [f"## {title}", textwrap.fill(introduction, 100)]
        parts += [entry(title_of(path), package()[path], 3) for path in paths.split()]
    return "\n\n".join(parts) + "\n"


def own_flags(command):
    for flag in typer.main.get_command(app).commands[command].params:
        if flag.param_type_name == "option":
            written = ", ".join(flag.opts + flag.secondary_opts)
            written += "" if flag.is_flag else f" {flag.metavar or 'VALUE'}"
            default = flag.show_default if isinstance(flag.show_default, str) else flag.default
            shown = default is not None and not flag.is_flag
            yield written, flag.help + f" Default: {default}." * shown


def flags_of(name):
    """Those of a command, or under "reading" those that all commands which read files share."""
    peek, *others = (list(own_flags(command)) for command in ("peek", "check", "index"))
    shared = [flag for flag in peek if flag[0] != "--json" and all(flag in each for each in others)]
    return shared if name == "reading" else [f for f in own_flags(name) if f not in shared]


def cli_page():
    def filled(match):
        return f"{match[1]}\n\n{table('Flag', flags_of(match[2]))}\n\n{match[3]}"

    text = (ROOT / "docs/cli.md").read_text("utf-8")
    return re.sub(r"(?s)(<!-- flags of (.*?) -->).*?(<!-- end of flags -->)", filled, text)


PAGES = {"docs/api.md": api_page, "docs/cli.md": cli_page}

if __name__ == "__main__":
    for path, page in PAGES.items():
        (ROOT / path).write_text(page(), "utf-8")
