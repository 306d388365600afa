"""Reading files on the workers of a cluster, so that their stored bytes bypass the caller."""

import logging
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, Generic, NamedTuple, TypeVar, cast

from feedline.errors import FeedlineWarning
from feedline.io.stores.file import File
from feedline.io.stores.local import LocalStore
from feedline.io.stores.remote import RemoteStore
from feedline.runtime.metrics import Traffic, count_read, traffic
from feedline.runtime.run import Run
from feedline.runtime.task import check_still_wanted

T = TypeVar("T")

log = logging.getLogger(__name__)


class _ReadResult(NamedTuple, Generic[T]):
    value: T
    nbytes: int
    requests: int
    warned: list[Warning | str]


def workers_may_read(run: Run, file: File) -> bool:
    """Not with a download cache, which lies on the caller's disk and is filled by the caller."""
    store = file.store
    plain = type(store) is LocalStore or (type(store) is RemoteStore and not store.context.cache)
    return plain and run.workers.read_files


def read_on_a_worker(
    run: Run, read: Callable[..., T], reader: object, files: Sequence[File], *args: Any
) -> T | None:
    """Run `read(reader, files, *args)` on a worker. The files must be of one store.

    After any failure it returns None, and the caller reads the files itself. That either works,
    because only the caller can reach them, or raises the proper error.
    """
    store = files[0].store
    if not run.workers.read_files:
        return None
    try:
        stamps = [] if store.remote else list(map(_stamp, files))
    except OSError:
        return None
    bare = [replace(file, store=None) for file in files]  # type: ignore[arg-type]
    try:
        outcome = run.workers.compute(_read, (store, reader), read, bare, stamps, args)
    except Exception as error:  # Storage options may hold what cannot be sent.
        check_still_wanted()
        outcome = str(error)
    if isinstance(outcome, str):
        log.info("A worker cannot read %s (%s), so this process reads.", files[0].path, outcome)
        run.workers.read_files = False
        return None
    for file in files:
        store.check_unchanged(file)
    count_read(outcome.nbytes, requests=outcome.requests)
    for warning in outcome.warned:
        warnings.warn(warning, stacklevel=1)
    return cast(T, outcome.value)


def _read(
    fixed: tuple[Any, ...],
    read: Callable[..., T],
    bare: list[File],
    stamps: list[tuple[int, int]],
    args: tuple[Any, ...],
) -> _ReadResult[T] | str:
    """Runs on the worker. It returns what was read, or the reason why nothing was."""
    store, reader = fixed
    files = [replace(file, store=store) for file in bare]
    token = traffic.set(counts := Traffic())
    try:
        if stamps and stamps != list(map(_stamp, files)):
            return "it has another file at that path"
        with warnings.catch_warnings(record=True, action="always") as caught:
            value = read(reader, files, *args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    finally:
        traffic.reset(token)
    warned = [each.message for each in caught or () if each.category is FeedlineWarning]
    return _ReadResult(value, counts.nbytes, counts.requests, warned)


def _stamp(file: File) -> tuple[int, int]:
    """A file's size and time, which unlike its inode are equal on all machines that share it."""
    status = os.stat(file.path)
    return status.st_size, status.st_mtime_ns
