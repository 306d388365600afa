"""Chat templates, rendered as Transformers renders them."""

import json
from collections.abc import Mapping
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from feedline.errors import require

OPEN, CLOSE = "\ufdd0", "\ufdd1"
"""Two of the code points that Unicode keeps for a program's own use. They bracket a reply."""

_TODAY = datetime(2025, 1, 1)
"""With the real date, a resumed run would get other tokens, and so could ranks at midnight."""


@lru_cache(maxsize=32)
def compiled(source: str, marked: bool = False) -> Any:
    """The template, in a sandbox. If `marked`, it brackets its `{% generation %}` blocks."""
    require("jinja2", extra="chat", purpose="A chat template")
    from jinja2 import ext, nodes, sandbox

    class Generation(ext.Extension):
        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(["name:endgeneration"], drop_needle=True)
            return nodes.CallBlock(self.call_method("block"), [], [], body).set_lineno(line)

        def block(self, caller: Any) -> str:
            return f"{OPEN}{caller()}{CLOSE}" if marked else str(caller())

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(raise_exception=_refuse, strftime_now=_TODAY.strftime)
    return environment.from_string(source)


def plain(value: Any) -> Any:
    """The value as JSON types. A template is another's code, and gets no object with methods."""
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        return {plain(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic):
        return plain(value.item())
    return str.__str__(value) if isinstance(value, str) else f"<{type(value).__name__}>"


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)
