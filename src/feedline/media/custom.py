"""`decode`: decodes media files of any kind, with a decoder from `feedline.ext`."""

from collections.abc import Iterator
from concurrent.futures import CancelledError
from typing import Any

import numpy as np

from feedline import ext
from feedline.data.block import Block
from feedline.data.column import nbytes
from feedline.data.transform import Identity, Outcome
from feedline.errors import ArgumentError, BadFile, listed
from feedline.ext import registry
from feedline.media.options import MEDIA, MediaOptions, with_defaults
from feedline.media.rows import MediaRow
from feedline.media.step import Arrays, MediaStep
from feedline.plan.logical import Op
from feedline.runtime.task import UserCall, watched
from feedline.sources.objects.values import owned


class Decode(MediaStep[bytes]):
    step = "decode"
    calls_user = True

    def __init__(
        self, op: Op, column: str, decoder: object, into: str | None, options: MediaOptions
    ) -> None:
        super().__init__(op, column, into, with_defaults(self.step, options, MEDIA))
        self._decoder = _decoder_of(decoder)
        self.name = f"{self.step}({column}, {self._decoder.name})"
        self.arguments["decoder"] = (self._decoder.name, self._decoder.version, self._decoder)
        self.request_draws(1)

    def identity(self) -> Identity:
        signature = f"decode({self._decoder.name} v{self._decoder.version})"
        return super().identity()._replace(signature=signature)

    def run_in_slices(self, block: Block) -> Iterator[Outcome]:
        slices = super().run_in_slices(block)
        while True:
            with watched(UserCall(self.label, block.origins.place, len(block))):
                outcome = next(slices, None)
            if outcome is None:
                return
            yield outcome
            del outcome  # Its memory must be free before the next slice is made.

    def decode(self, data: bytes, row: MediaRow, out: Arrays) -> tuple[Any, int]:
        rng = np.random.Generator(np.random.PCG64(int(row.draws[0] * 2**53)))
        try:
            # A copy, since the decoder may use its buffer again, or give a read-only view.
            cell = owned(self._decoder.decode(data, rng))
        except (CancelledError, MemoryError, ImportError):  # The file is not at fault.
            raise
        except Exception as error:
            raise BadFile(f"{type(error).__name__}: {error}") from error
        return cell, nbytes([cell])


def _decoder_of(given: object) -> ext.Decoder:
    found = registry.decoder_named(given) if isinstance(given, str) else registry.usable(given)
    if not isinstance(found, ext.Decoder):
        known = listed(registry.names(registry.DECODER_GROUP)) or "none"
        raise ArgumentError(
            f"decode takes a feedline.ext.Decoder or the name of one, but got {given!r:.60}. "
            f"Those that are registered or installed are: {known}."
        )
    return found
