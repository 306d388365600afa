"""Turns cells and names into short text that neither a terminal nor a notebook acts on."""

import html
from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Any

_SHOWN_BYTES = 32
_MOST_ITEMS, _MOST_FIELDS = 8, 16
_DEEPEST = 6


def escaped(text: str) -> str:
    """Spell out the characters that do not print, such as ESC or a change of direction."""
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def as_html(text: str, style: str = "") -> str:
    """Escape text for HTML, and put it in `<code>`, which MathJax and KaTeX leave alone."""
    plain = "font:inherit;color:inherit;background:none;border:0;padding:0;white-space:pre-wrap"
    return f'<code style="{plain};{style}">{html.escape(escaped(text))}</code>'


def html_output(content: str) -> str:
    """Wrap a notebook's output in the classes that tell MathJax 2 and 3 to leave it alone."""
    return f'<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">{content}</div>'


def plural(number: int, noun: str) -> str:
    """Write a number with its noun, as in "1 row" and "2,000 rows"."""
    return f"{number:,} {noun}{'s' * (number != 1)}"


def cut(text: str, chars: int) -> str:
    return text if len(text) <= chars else f"{text[:chars]}…"


def summary(value: Any) -> str:
    """Write a cell as text. Arrays, and all but a few bytes, are described and not spelled out."""
    return _described(value) or str(value)


def brief(value: Any, chars: int) -> str:
    """Write a cell in about so many characters. A longer text or list says how long it is."""
    try:
        text = value if isinstance(value, str) else _spelled(value, chars, 0)
        if isinstance(value, str) and len(value) > chars:
            return f"{cut(text, chars)} ({len(value):,} characters)"
        if isinstance(value, list | tuple) and (len(value) > _MOST_ITEMS or len(text) > chars):
            return f"{cut(text, chars)} ({plural(len(value), 'item')})"
    except Exception:  # A cell may be any object of the user's.
        text = f"<{type(value).__name__}>"
    return cut(text, chars)


def _described(value: Any) -> str | None:
    if isinstance(value, bytes | bytearray) and len(value) > _SHOWN_BYTES:
        return f"<{len(value):,} bytes>"
    if hasattr(value, "getbands"):
        return f"<{value.mode} image {value.height} x {value.width}>"
    if hasattr(value, "dtype") and (shape := tuple(getattr(value, "shape", ()))):
        return f"<{value.dtype} {' x '.join(map(str, shape))}>"
    return None


def _spelled(value: Any, chars: int, depth: int) -> str:
    """Write a nested value, and look at little more of it than is shown."""
    if depth > _DEEPEST:
        return "…"
    if isinstance(value, str):
        return repr(cut(value, chars))
    if isinstance(value, Mapping):
        fields = (
            f"{_spelled(key, chars, depth + 1)}: {_spelled(item, chars, depth + 1)}"
            for key, item in value.items()
        )
        return f"{{{_joined(islice(fields, _MOST_FIELDS), len(value), chars)}}}"
    if isinstance(value, list | tuple):
        items = (_spelled(item, chars, depth + 1) for item in value[:_MOST_ITEMS])
        return f"[{_joined(items, len(value), chars)}]"
    return summary(value)


def _joined(parts: Iterable[str], count: int, chars: int) -> str:
    taken = []
    for part in parts:
        taken.append(part)
        if (chars := chars - len(part) - 2) < 0:
            break
    return ", ".join(taken + ["…"] * (len(taken) < count))
