"""The iterator that a Loader hands out."""

from typing import Any, Protocol, Self

from feedline.core.errors import ArgumentError, FeedlineError


class Stepper(Protocol):
    """The loader, as its iterators see it. `_active` is the token of the one that may step it."""

    _active: object

    def _begin(self, token: object) -> None: ...

    def _step(self) -> tuple[list[Any], bool]: ...

    def _abandon(self) -> None: ...


class Batches:
    """Once it has failed it keeps failing, so that it never looks like one that finished."""

    def __init__(self, loader: Stepper) -> None:
        self._loader = loader
        self._token: object = None
        self._ended = False
        self._error: FeedlineError | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        loader = self._loader
        if self._error is not None:
            raise self._error
        if self._ended:
            raise StopIteration
        if self._token is None:
            self._token = object()
            loader._begin(self._token)
        elif loader._active is not self._token:
            raise ArgumentError("A newer iterator has taken over this loader. Use one at a time.")
        try:
            batches, self._ended = loader._step()
        except FeedlineError as error:
            self._error = error
            raise
        if not batches:
            raise StopIteration
        return batches[0]

    def __del__(self) -> None:
        if self._token is not None and self._loader._active is self._token and not self._ended:
            self._loader._abandon()
