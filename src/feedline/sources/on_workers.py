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


class _Read(NamedTuple, Generic[T]):
    value: T
    nbytes: int
    requests: int
    warned: list[Warning | str]


def workers_may_read(run: Run, file: File) -> bool:
    """A download cache lies on the caller's disk, and so is filled by the caller."""
    store = file.store
    plain = type(store) is LocalStore or (type(store) is RemoteStore and not store.context.cache)
    return plain and run.workers.read_files


def read_on_a_worker(
    run: Run, read: Callable[..., T], reader: object, files: Sequence[File], *args: Any
) -> T | None:
    """`read(reader, files, *args)`, for files of one store. None if the caller must read them.

    That is so after any failure: the caller then either reaches the files, or words the error.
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
) -> _Read[T] | str:
    """What was read, or why nothing was."""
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
    return _Read(value, counts.nbytes, counts.requests, warned)


def _stamp(file: File) -> tuple[int, int]:
    """Equal on machines that share the file. Its inode need not be."""
    status = os.stat(file.path)
    return status.st_size, status.st_mtime_ns
