"""Extensions by name: feedline's own, those that a program registers, and installed ones."""

import re
from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from feedline.errors import ArgumentError
from feedline.ext.protocols import Decoder, Format, Source
from feedline.io.formats import ALIASES, FORMATS

T = TypeVar("T")
Reader: TypeAlias = Format | type[Source]

FORMAT_GROUP, DECODER_GROUP = "feedline.formats", "feedline.decoders"
"""The groups of entry points. One is loaded only when its name is asked for, so installing a
package never changes what a program reads."""

_reserved = {*FORMATS, *ALIASES, "files", "metadata", "coco", "tokens"}
_readers: dict[str, Reader] = {}
_decoders: dict[str, Decoder] = {}


def register(extension: T) -> T:
    """Make an extension known by its name, to `fl.read(format=...)` or to `Pipeline.decode`.

    A later extension replaces an earlier one of the same name. The names of feedline's own formats
    cannot be taken. A registered format or source is also chosen by its `extensions`, but only
    where no file has a format that feedline knows.

    Args:
        extension: A `Format` or a `Decoder`, the class of either, or the class of a `Source` whose
            constructor takes a `Folder`.

    Returns:
        The argument, so that `register` also works as a class decorator.
    """
    made = usable(extension)
    if isinstance(made, Decoder):
        _decoders[made.name] = made
    elif made.name in _reserved:
        raise ArgumentError(
            f"register: {made.name!r} is a format of feedline's. Choose another name."
        )
    else:
        _readers[made.name] = made
    return extension


def register_own(source: type[Source]) -> None:
    """Register one of feedline's own readers, whose name nobody else may take."""
    register(source)
    _reserved.add(source.name)


def usable(extension: Any) -> Reader | Decoder:
    """Check an extension, and instantiate it if it is a class that needs no folder."""
    if isinstance(extension, type) and issubclass(extension, Format | Decoder):
        extension = extension()
    is_source = isinstance(extension, type) and issubclass(extension, Source)
    if not (is_source or isinstance(extension, Format | Decoder)):
        remedy = " For a Source that is made already, use fl.source."
        raise ArgumentError(
            "Expected a Format, a Decoder or the class of a Source, all from feedline.ext, but "
            f"got {extension!r:.80}.{remedy * isinstance(extension, Source)}"
        )
    check_named(extension)
    checked: Reader | Decoder = extension
    return checked


def check_named(extension: Any) -> None:
    name, version = getattr(extension, "name", None), getattr(extension, "version", None)
    if not (isinstance(name, str) and re.fullmatch(r"[\w-]+", name) and type(version) is int):
        kind = extension if isinstance(extension, type) else type(extension)
        raise ArgumentError(
            f"{kind.__name__} needs a name of letters, digits, _ and -, and an integer version, "
            f"but they are {name!r} and {version!r}. States are recognized by them."
        )


def reader_of(format: object) -> Reader | None:
    """The extension that the `format` argument is or names, if any."""
    if format is None or (isinstance(format, str) and (format in _readers or format in _reserved)):
        return _readers.get(format or "")
    found = _installed(FORMAT_GROUP, format) if isinstance(format, str) else usable(format)
    if isinstance(found, Decoder):
        raise ArgumentError(f"read: {found.name} is a Decoder. Give it to Pipeline.decode.")
    return found


def decoder_named(name: str) -> Reader | Decoder | None:
    return _decoders.get(name) or _installed(DECODER_GROUP, name)


def by_extension(paths: Sequence[str]) -> Reader | None:
    """The one registered reader that has the extension of some of these files, if there is one."""
    found = [r for r in _readers.values() if any(p.lower().endswith(suffixes(r)) for p in paths)]
    return found[0] if len(found) == 1 else None


def suffixes(reader: Reader) -> tuple[str, ...]:
    given = reader.extensions
    return tuple(each.lower() for each in ([given] if isinstance(given, str) else given))


def names(group: str) -> list[str]:
    """The names of the registered and the installed extensions of one group."""
    from importlib.metadata import entry_points

    registered = _readers if group == FORMAT_GROUP else _decoders
    return list(dict.fromkeys([*registered, *sorted(entry_points(group=group).names)]))


def _installed(group: str, name: str) -> Reader | Decoder | None:
    from importlib.metadata import entry_points  # It is slow to import.

    found = {point.value: point for point in entry_points(group=group, name=name)}
    if len(found) > 1:
        raise ArgumentError(
            f"Several installed packages offer {name!r}: {', '.join(sorted(found))}. "
            "Import the one that is meant, and pass it in place of its name."
        )
    return usable(found.popitem()[1].load()) if found else None
