"""A check for what an adapter uses of a framework beyond its documented interface."""

import sys
from operator import attrgetter

from feedline.errors import MissingExtraError


def check_internals(library: str, owner: object, *paths: str) -> None:
    """Refuse a version of `library` in which `owner` lacks one of these dotted attributes.

    An override of a method that is gone would never be called, and nothing else would show it.
    """
    for path in paths:
        try:
            attrgetter(path)(owner)
        except AttributeError:
            name = getattr(owner, "__name__", type(owner).__name__)
            raise MissingExtraError(
                f"feedline relies on {name}.{path}, which {library} "
                f"{sys.modules[library].__version__} does not have. Upgrade feedline, or install a "
                f"version of {library} that its docs/compatibility.md lists as tested."
            ) from None
