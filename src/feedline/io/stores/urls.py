"""Tells kinds of URL apart, and keeps secrets out of the URLs and errors that people may see."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

SCHEME_AND_HOST = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]+)://([^/]*)")

_WEB_SECRETS = re.compile(r"(?<=://)[^/?#]*@|[?#].*", re.DOTALL)
# Elsewhere `?` is a wildcard, and `container@account` is an address.
_OTHER_SECRETS = re.compile(r"(?<=://)[^/:@]*:(?!\d+/)[^@]*@|\?[\w.-]+=.*", re.DOTALL)
_URL = re.compile(r"\b[a-z][\w+.-]*://[^\s'\"]+", re.IGNORECASE)
_SECRET_NAME = re.compile(r"key|secret|token|pass|sig|auth|cookie|credential|connection", re.I)


def is_url(text: str) -> bool:
    return SCHEME_AND_HOST.match(text) is not None


def on_hub(url: str) -> bool:
    return url.startswith("hf://datasets/")


def is_web(url: str) -> bool:
    return url[:8].lower().startswith(("http://", "https://"))


def public(url: str) -> str:
    """A URL without its password and its query.

    >>> public("https://ada:hunter2@example.com/a.txt?Signature=abc")
    'https://example.com/a.txt'
    """
    if "://" not in url:
        return url
    return (_WEB_SECRETS if is_web(url) else _OTHER_SECRETS).sub("", url)


def scrubbed(error: BaseException, options: Mapping[str, Any]) -> str:
    """The first line of another library's error, without the secrets that it may quote."""
    text = _URL.sub(lambda url: public(url[0]), str(error))
    for secret in _secret_values(options):
        text = text.replace(secret, "***")
    return text.partition("\n")[0][:300].rstrip(". ") or type(error).__name__


def _secret_values(options: Mapping[str, Any]) -> Iterator[str]:
    for name, value in options.items():
        if isinstance(value, Mapping):
            yield from _secret_values(value)
        elif isinstance(value, str) and value and _SECRET_NAME.search(str(name)):
            yield value
