"""Checks of the arguments of `read` that say how CSV and JSON are written."""

import re

from feedline.errors import ArgumentError, check_choice, check_int
from feedline.io.formats.base import Options

ORIENTS = ("records", "columns", "index", "split", "table", "values")

_CSV, _JSON = ("csv", "tsv"), ("json",)
_FORMATS_OF = {
    **dict.fromkeys(("delimiter", "decimal", "header", "quote", "escape"), _CSV),
    **dict.fromkeys(("first_row", "footer", "nulls"), _CSV),
    **dict.fromkeys(("field", "orient"), _JSON),
    "pandas_index": _CSV + _JSON,
}


def check_text_options(options: Options, kind: str) -> None:
    for name, kinds in _FORMATS_OF.items():
        if getattr(options, name) is not None and kind not in kinds:
            meant = " and ".join(map(str.upper, kinds))
            raise ArgumentError(f"read: {name} is for {meant}, but the format is {kind!r}.")
    _check_marks(options)
    _check_lines(options)
    nulls = options.nulls
    if nulls is not None and not (type(nulls) is tuple and all(type(n) is str for n in nulls)):
        raise ArgumentError(f'nulls must be a list of strings, as in ["", "?"], but is {nulls!r}.')
    if options.field is not None and not isinstance(options.field, str):
        raise ArgumentError(f"field must be the name of one key, but it is {options.field!r}.")
    choices = {"decimal": (".", ","), "orient": ORIENTS, "pandas_index": ("drop", "keep")}
    for name, allowed in choices.items():
        if getattr(options, name) is not None:
            check_choice(name, getattr(options, name), allowed)
    if options.pandas_index and kind in _JSON and options.orient in (None, "records", "values"):
        raise ArgumentError(
            'read: pandas_index needs orient="columns", "index", "split" or "table", since other '
            f"JSON holds no index, but orient is {options.orient!r}."
        )


def _check_marks(options: Options) -> None:
    delimiter = options.delimiter
    if delimiter is not None and not re.fullmatch(r'[^"\r\n\x80-\U0010ffff]', str(delimiter)):
        raise ArgumentError(f"delimiter must be one ASCII character, but it is {delimiter!r}.")
    for name, mark in (("quote", options.quote), ("escape", options.escape)):
        if mark is None or (mark is False and name == "quote"):
            continue
        if not isinstance(mark, str) or not re.fullmatch(r"[!-/:-@\[-`{-~]", mark):
            none = ", or False for no quoting" * (name == "quote")
            raise ArgumentError(f"{name} must be one punctuation mark{none}, but it is {mark!r}.")
        if mark == (delimiter or ","):
            raise ArgumentError(f"{name} must differ from the delimiter, but both are {mark!r}.")


def _check_lines(options: Options) -> None:
    header, least = options.header, 1
    if header is not False and not isinstance(header, tuple):
        line = 1 if header is None else header
        least += check_int("header, the number of the header's line,", line, least=1)
    if options.first_row is not None:
        check_int("first_row, a line below any header,", options.first_row, least=least)
    if options.footer is not None:
        check_int("footer, a number of rows,", options.footer, least=0)
