"""The arguments of `read` that are for token files."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np

from feedline.errors import ArgumentError, check_bool, check_choice, check_int, listed, warn
from feedline.io.formats.token_file import TokenFile

TOKENS = "tokens"


@dataclass(frozen=True)
class TokenOptions:
    """The constructor checks each value by itself, and the methods check the rest."""

    dtype: Any = None
    length: int | None = None
    eos: int | None = None
    shift: bool = False
    tail: str = "pad"

    def __post_init__(self) -> None:
        for name, least in (("length", 1), ("eos", 0)):
            if (value := getattr(self, name)) is not None:
                object.__setattr__(self, name, check_int(name, value, least=least))
        if self.dtype is not None:
            object.__setattr__(self, "dtype", _integer_type(self.dtype))
        check_bool("shift", self.shift)
        check_choice("tail", self.tail, ("pad", "drop"))

    @property
    def pad_id(self) -> int:
        return self.eos or 0

    def check_use(self, kind: object, **others: object) -> None:
        """Refuse these options for another format, and refuse the `others` for token files.

        `others` are the arguments of `read` that token files have no use for. None means not given.
        """
        values = ((each, getattr(self, each.name)) for each in fields(self))
        given = [each.name for each, value in values if value is not None and value != each.default]
        if kind != TOKENS and given:
            raise ArgumentError(f'read: {listed(given)} is for token files. Pass format="tokens".')
        if self.length is None and (of_windows := {"shift", "tail"}.intersection(given)):
            raise ArgumentError(
                f"read: {listed(sorted(of_windows))} is for rows of one length. Pass length=, or "
                "read documents and pack them."
            )
        if kind == TOKENS and (unused := [name for name in others if others[name] is not None]):
            why = " Windows and indexed documents are counted without it." * ("index" in unused)
            raise ArgumentError(f'read: {listed(unused)} is not for format="tokens".{why}')

    def check_files(self, files: Sequence[TokenFile]) -> None:
        """Refuse options that cannot suit these files, and warn of a `dtype` that looks wrong."""
        if self.dtype is not None and (likelier := files[0].likelier_type()):
            warn(
                f"read: dtype is {self.dtype.name}, but the first ids of {files[0].file.path} look "
                f'like {likelier}. If they are, pass dtype="{likelier}".'
            )
        longest = max(each.tokens for each in files)
        if self.tail == "drop" and 0 < longest < (self.length or 0):
            raise ArgumentError(
                f'read: length is {self.length:,} and tail is "drop", but the longest file has '
                f'{longest:,} tokens. Pass tail="pad".'
            )
        for each in files:
            if self.pad_id > min(np.iinfo(each.dtype).max, np.iinfo(np.int32).max):
                raise ArgumentError(
                    f"read: eos is {self.eos}, which is no id that the {each.dtype.name} tokens "
                    f"of {each.file.path} can have. Check eos and dtype."
                )

    def arguments(self, files: Sequence[TokenFile]) -> dict[str, Any]:
        """For an `Identity`, with the types that the files turned out to have."""
        companions = [file for each in files for file in each.companions]
        return vars(self) | {"dtype": [each.dtype.str for each in files], "companions": companions}


def _integer_type(given: Any) -> np.dtype[Any]:
    problem = f'dtype must be a type of integer, such as "uint16", but it is {given!r}.'
    try:
        dtype: np.dtype[Any] = np.dtype(given)
    except TypeError as error:
        raise ArgumentError(problem) from error
    if dtype.kind not in "iu":
        raise ArgumentError(problem)
    return dtype
