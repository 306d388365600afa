"""A cheap first try for the many plain URLs of one web server.

obstore needs a third of the CPU time that a request from Python does, which shows when each file is
a photograph. It cannot do all that `StorageContext.get` does, so whatever it fails at goes there.
"""

import re
import threading
import time
from collections import Counter
from collections.abc import Iterable
from datetime import timedelta
from functools import lru_cache
from typing import Any

from feedline.io.stores.client import TIMEOUT, Admit

# obstore spells a path anew, and only these come out as they went in.
_PLAIN = re.compile(r"(https?://[\w.-]+(?::\d+)?)((?:/[\w-][\w.-]*)+)", re.ASCII)
_WORTH_A_CLIENT = 8
_REST_SECONDS = 60

_connecting = threading.Lock()


def busy_sites(urls: Iterable[str]) -> set[str]:
    """The servers that enough of the URLs are on."""
    sites = Counter(parts[1] for url in urls if (parts := _PLAIN.fullmatch(url)))
    return {site for site, count in sites.items() if count >= _WORTH_A_CLIENT}


def attempt(url: str, sites: set[str], admit: Admit) -> bytes | None:
    """The whole file, or None if it must be fetched in the usual way."""
    from feedline.io.stores.bucket import claim_obstore

    if not (parts := _PLAIN.fullmatch(url)) or parts[1] not in sites or not claim_obstore():
        return None
    with _connecting:
        site = _site(parts[1])
    return site.get(parts[2][1:], admit)


class _Site:
    def __init__(self, root: str) -> None:
        self._root = root
        self._store: Any = None
        self._resting_until = 0.0

    def get(self, path: str, admit: Admit) -> bytes | None:
        if time.monotonic() < self._resting_until:
            return None
        try:
            answer = self._connected().get(path)
        except Exception as error:
            self._failed(error)
            return None
        admit(answer.meta["size"])
        try:
            return bytes(answer.bytes())
        except Exception as error:
            self._failed(error)
            return None

    def _failed(self, error: Exception) -> None:
        """A server that is in trouble may ask for a pause, which only the usual way can hear."""
        if not isinstance(error, FileNotFoundError):
            self._resting_until = time.monotonic() + _REST_SECONDS

    def _connected(self) -> Any:
        with _connecting:
            if self._store is None:
                from obstore.store import HTTPStore

                self._store = HTTPStore(
                    self._root,
                    client_options={
                        "allow_http": True,
                        "timeout": timedelta(seconds=TIMEOUT),
                        "user_agent": "feedline",
                    },
                    retry_config={"max_retries": 0},
                )
            return self._store


_site = lru_cache(16)(_Site)
