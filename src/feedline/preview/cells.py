"""Cells and names as short text, which neither a terminal nor a notebook acts on."""

import html
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

_SHOWN_BYTES = 32
_MOST_ITEMS, _MOST_FIELDS = 8, 16
_DEEPEST = 6


def escaped(text: str) -> str:
    """With what does not print, such as ESC or a change of direction, spelled out."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def as_html(text: str, style: str = "") -> str:
    """In `<code>`, where MathJax and KaTeX look for no formulas."""
    plain = "font:inherit;color:inherit;background:none;border:0;padding:0;white-space:pre-wrap"
    return f'<code style="{plain};{style}">{html.escape(escaped(text))}</code>'


def html_output(content: str) -> str:
    """With the classes that tell MathJax 2 and 3 to leave it alone."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{content}</div>'


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"


def cut(text: str, letters: int) -> str:
    return text if len(text) <= letters else f"{text[:letters]}…"


def summary(value: Any) -> str:
    """A cell as text. Arrays and all but a few bytes are described, not spelled out."""
    return _described(value) or str(value)


def brief(value: Any, letters: int) -> str:
    """A `summary` of about so many letters, which says how long a longer text or list is."""
    try:
        text = value if isinstance(value, str) else _spelled(value, letters, 0)
        if isinstance(value, str) and len(value) > letters:
            return f"{cut(text, letters)} ({len(value):,} characters)"
        if isinstance(value, list | tuple) and (len(value) > _MOST_ITEMS or len(text) > letters):
            return f"{cut(text, letters)} ({counted(len(value), 'item')})"
    except Exception:  # A cell may be any object of the user's.
        text = f"<{type(value).__name__}>"
    return cut(text, letters)


def _described(value: Any) -> str | None:
    if isinstance(value, bytes | bytearray) and len(value) > _SHOWN_BYTES:
        return f"<{len(value):,} bytes>"
    if hasattr(value, "getbands"):
        return f"<{value.mode} image {value.height} x {value.width}>"
    if hasattr(value, "dtype") and (shape := tuple(getattr(value, "shape", ()))):
        return f"<{value.dtype} {' x '.join(map(str, shape))}>"
    return None


def _spelled(value: Any, letters: int, depth: int) -> str:
    """It looks at little more of the value than it shows."""
    if depth > _DEEPEST:
        return "…"
    if isinstance(value, str):
        return repr(cut(value, letters))
    if isinstance(value, Mapping):
        fields = (
            f"{_spelled(key, letters, depth + 1)}: {_spelled(item, letters, depth + 1)}"
            for key, item in value.items()
        )
        return f"{{{_joined(islice(fields, _MOST_FIELDS), len(value), letters)}}}"
    if isinstance(value, list | tuple):
        items = (_spelled(item, letters, depth + 1) for item in value[:_MOST_ITEMS])
        return f"[{_joined(items, len(value), letters)}]"
    return summary(value)


def _joined(parts: Iterable[str], count: int, letters: int) -> str:
    taken = []
    for part in parts:
        taken.append(part)
        if (letters := letters - len(part) - 2) < 0:
            break
    return ", ".join(taken + ["…"] * (len(taken) < count))
