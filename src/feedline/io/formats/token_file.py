"""What a file of token ids holds, from its header or from the files that its writer put beside it.

The writers are Megatron, nanoGPT, llm.c, OLMo, datatrove and NumPy.
"""

import io
import math
import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ArgumentError, DataError
from feedline.io.formats import format_of
from feedline.io.formats.compression import is_sequential, open_inflated
from feedline.io.formats.npy_header import MAGIC, read_header
from feedline.io.formats.token_index import (
    DocumentIndex,
    EndsIndex,
    EqualDocuments,
    MegatronIndex,
    SpansIndex,
)
from feedline.io.stores.file import File

EXTENSIONS = (".bin", ".npy", ".ds")
COMPANIONS = (".idx", ".ds.index", ".ds.metadata", ".ds.loss", ".csv.gz")

Sibling: TypeAlias = Callable[[File, str], File | None]
"""Finds the file that has a token file's name, with another extension."""

_LLMC_HEADER_BYTES = 1024
_LLMC_TYPES = {(20240520, 1): "<u2", (20240801, 7): "<u4"}
_LLMC_EVALUATION = 20240522
_LARGEST_ID = np.iinfo(np.int32).max
_LARGEST_VOCABULARY = 1 << 24
_SAMPLE_TOKENS = 64


@dataclass(frozen=True)
class TokenFile:
    """A file of token ids, with their type and the files that belong to it."""

    file: File
    dtype: np.dtype[Any]
    offset: int = 0
    """The bytes before the first token."""
    index: DocumentIndex | None = None
    loss: File | None = None
    """datatrove's file with a byte for each token, which is 0 if the token gets no loss."""

    @property
    def tokens(self) -> int:
        return (self.file.size - self.offset) // self.dtype.itemsize

    @property
    def companions(self) -> list[File]:
        return [file for file in (self.index and self.index.file, self.loss) if file]

    def byte(self, token: Any) -> Any:
        """Where a token starts in the file, or each of an array of them."""
        return self.offset + token * self.dtype.itemsize

    def read(self, start: int, stop: int) -> NDArray[Any]:
        return np.frombuffer(self.file.read(self.byte(start), self.byte(stop)), self.dtype)

    def loss_mask(self, start: int, stop: int) -> NDArray[np.bool_]:
        if self.loss is None:
            return np.ones(stop - start, bool)
        return np.frombuffer(self.loss.read(start, stop), np.uint8).astype(bool)

    def likelier_type(self) -> str | None:
        """The other usual type, if the first ids look as if that one were being misread."""
        ids = self.read(0, _SAMPLE_TOKENS).astype(np.int64)
        if self.dtype.itemsize == 4 and ids.max(initial=0) >= _LARGEST_VOCABULARY:
            return "uint16"
        halves = self.dtype.itemsize == 2 and len(ids) == _SAMPLE_TOKENS
        return "uint32" if halves and ids[1::2].max() < 4 <= ids[::2].max() else None

    def bad_id(self, value: int) -> DataError:
        return DataError(
            f"read: {self.file.path} holds {value:,}, which is no token's id. "
            f"Its type is probably not {self.dtype.name}."
        )


def first_bad_id(ids: NDArray[Any]) -> int | None:
    """The place of the first negative or huge id, which is how a wrong type mostly shows."""
    limits = np.iinfo(ids.dtype)
    negative = limits.min < 0 and ids.min(initial=0) < 0
    if negative or (limits.max > _LARGEST_ID and ids.max(initial=0) > _LARGEST_ID):
        return int(np.argmax(ids < 0 if negative else ids > _LARGEST_ID))
    return None


def token_file(file: File, dtype: np.dtype[Any] | None, sibling: Sibling) -> TokenFile:
    """Work out what a file holds. If it states its type, the user's `dtype` must agree."""
    if is_sequential(file):
        raise DataError(f"read: {file.path} is compressed. Decompress token files first.")
    as_bytes = dtype is not None and dtype.itemsize == 1  # Any file can be meant as that.
    if not as_bytes and (kind := format_of(file.path)):
        raise DataError(f"read: by its name, {file.path} holds {kind}. Leave format out.")
    found = _stated(file, sibling)
    if found is None and dtype is None:
        raise ArgumentError(
            f"read: {file.path} has no header and no index that gives the type of its tokens, and "
            'a size cannot tell. Pass dtype="uint16", as for nanoGPT, or dtype="uint32".'
        )
    found = found or TokenFile(file, np.dtype(dtype))
    if dtype is not None and dtype.name != found.dtype.name:
        raise ArgumentError(
            f"read: dtype is {dtype.name}, but {file.path} is known to hold {found.dtype.name}. "
            "Leave dtype out."
        )
    if (file.size - found.offset) % found.dtype.itemsize:
        raise DataError(
            f"read: {file.path} has {file.size:,} bytes, which are no whole number of "
            f"{found.dtype.name} tokens. It is cut short, or of another type."
        )
    return _with_companions(found, sibling)


def _stated(file: File, sibling: Sibling) -> TokenFile | None:
    """The file as its header or its writer's other files describe it, if any do."""
    if file.path.endswith(".bin") and (beside := sibling(file, ".idx")):
        index = MegatronIndex.of(beside, file)
        return TokenFile(file, index.dtype, index=index)
    if file.path.endswith(".ds") and (beside := sibling(file, ".ds.metadata")):
        return _datatrove(file, beside)
    head = file.read(0, _LLMC_HEADER_BYTES)
    if head.startswith(MAGIC):
        return _numpy(file, head)
    if file.path.endswith(".npz"):
        raise DataError(f"read: {file.path} is an archive. Save each array with numpy.save.")
    return _llmc(file, *struct.unpack_from("<3i", head)) if len(head) >= 12 else None


def _datatrove(file: File, metadata: File) -> TokenFile | None:
    """The file as its metadata describes it. Early versions did not write the size of a token."""
    _, bar, width = metadata.read(0, 4096).partition(b"\n")[0].strip().rpartition(b"|")
    if bar and width not in (b"2", b"4"):
        raise DataError(
            f"read: {metadata.path} gives {width.decode(errors='replace')!r:.20} as the bytes of "
            "a token, but only 2 and 4 are known."
        )
    return TokenFile(file, np.dtype(f"<u{width.decode()}")) if bar else None


def _llmc(file: File, magic: int, version: int, tokens: int) -> TokenFile | None:
    if magic == _LLMC_EVALUATION:
        raise DataError(f"read: {file.path} holds llm.c's evaluation questions, and not a text.")
    if all(magic != known for known, _ in _LLMC_TYPES):
        return None
    if (magic, version) not in _LLMC_TYPES:
        raise DataError(f"read: {file.path} is of llm.c, in the unknown version {version}.")
    found = TokenFile(file, np.dtype(_LLMC_TYPES[magic, version]), _LLMC_HEADER_BYTES)
    return _as_long_as_stated(found, tokens)


def _numpy(file: File, head: bytes) -> TokenFile:
    try:
        shape, fortran, dtype, size = read_header(io.BytesIO(head))
    except ValueError as error:
        raise DataError(f"read: {file.path}: its NumPy header cannot be read ({error}).") from error
    if dtype.kind not in "iu" or len(shape) not in (1, 2) or (fortran and len(shape) > 1):
        raise DataError(
            f"read: {file.path} holds {dtype} in the shape {shape}{', by columns' * fortran}, but "
            "tokens must be integers, in one axis or in rows."
        )
    index = EqualDocuments(*shape) if len(shape) == 2 else None
    return _as_long_as_stated(TokenFile(file, dtype, size, index), math.prod(shape))


def _as_long_as_stated(found: TokenFile, tokens: int) -> TokenFile:
    if found.byte(tokens) != found.file.size:
        raise DataError(
            f"read: the header of {found.file.path} states {tokens:,} tokens, but the file has "
            f"{max(0, found.tokens):,}. It is cut short or damaged."
        )
    return found


def _with_companions(found: TokenFile, sibling: Sibling) -> TokenFile:
    file = found.file
    if file.path.endswith(".npy") and not found.index and (spans := sibling(file, ".csv.gz")):
        # Nothing reads the index of an empty file later.
        if not found.tokens and open_inflated(spans)[0].read(1):
            raise DataError(
                f"read: {file.path} has no tokens, but {spans.path} lists documents. "
                "It is cut short."
            )
        return replace(found, index=SpansIndex(spans, file, found.tokens))
    if not file.path.endswith(".ds"):
        return found
    ends, loss = sibling(file, ".ds.index"), sibling(file, ".ds.loss")
    if loss and loss.size != found.tokens:
        raise DataError(
            f"read: {loss.path} has {loss.size:,} bytes, but must have one for each of the "
            f"{found.tokens:,} tokens of {file.path}."
        )
    index = EndsIndex.of(ends, file, found.tokens) if ends else None
    return replace(found, index=index, loss=loss)
