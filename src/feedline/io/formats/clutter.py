"""The members of an archive that are not data."""

import re

from feedline.io.stores.patterns import is_clutter

_TOOLS_FOLDERS = frozenset({"__MACOSX", "__pycache__", ".git", ".ipynb_checkpoints"})
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e|notice)(\.(md|txt))?", re.IGNORECASE)


def is_clutter_member(path: str) -> bool:
    """Unlike in a listing, a dot-folder alone hides nothing: archives keep the paths typed."""
    *folders, name = path.split("/")
    return (
        is_clutter(name)
        or not _TOOLS_FOLDERS.isdisjoint(folders)
        or _ABOUT_THE_DATA.fullmatch(name) is not None
    )
