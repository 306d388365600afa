"""Finding the files for `read(format="tokens")`, and opening them as documents or as windows."""

import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

from feedline.data.schema import ColumnNames, Schema
from feedline.data.transform import ErrorPolicy
from feedline.errors import ArgumentError, DataError, DeniedError, NotFoundError, listed, warn
from feedline.io.formats.base import Options
from feedline.io.formats.token_file import COMPANIONS, EXTENSIONS, TokenFile, token_file
from feedline.io.formats.tokens import DelimitedDocuments, IndexedDocuments
from feedline.io.stores.context import StorageContext
from feedline.io.stores.file import File, for_each
from feedline.io.stores.listing import find, with_relative_names
from feedline.io.stores.patterns import Listing, is_about_the_data, split_glob
from feedline.sources.discovery.hub import refuse_pointer
from feedline.sources.discovery.split_names import paths_of, splits_by_name, warn_of_several_splits
from feedline.sources.files import Files
from feedline.sources.streamed.source import StreamedFiles
from feedline.sources.tables.source import TableFiles
from feedline.sources.tokens.options import TOKENS, TokenOptions
from feedline.sources.tokens.windows import TokenWindows

_WRITERS_FILES = (".py", ".pkl", ".json", ".yaml", ".log")
"""What the tools that write token files leave among them, beside `COMPANIONS`."""

OnBad: TypeAlias = Callable[[File, DataError], None]


def open_tokens(
    locations: Sequence[str],
    context: StorageContext,
    tokens: TokenOptions,
    selected: ColumnNames = None,
    options: Options | None = None,
    split: str | None = None,
    revision: str | None = None,
    on_bad: OnBad | None = None,
) -> Files:
    """`on_bad` is told of each damaged file, which is then left out unless all are damaged."""
    options = options or Options()
    plain = Options(max_record_bytes=options.max_record_bytes)
    if unused := [name for name, value in vars(options).items() if value != vars(plain)[name]]:
        raise ArgumentError(f'read: {listed(unused)} has no effect with format="tokens".')
    files = _inspected(_listings(locations, context, revision), tokens, split, on_bad)
    tokens.check_files(files)
    if tokens.length is not None:
        return TokenWindows(files, tokens, selected)
    return _documents(files, tokens, selected, options)


def _listings(texts: Sequence[str], context: StorageContext, revision: str | None) -> list[Listing]:
    """List the locations. Megatron names a `.bin` and its `.idx` by their common prefix."""
    texts = [f"{text[:-4]}.bin" if text.endswith(".idx") else text for text in texts]
    try:
        return find(texts, context, revision)
    except (NotFoundError, DeniedError) as error:  # Without the right to list, both look alike.
        if len(texts) > 1:
            return [found for text in texts for found in _listings([text], context, revision)]
        if split_glob(texts[0])[1]:
            raise
        try:
            return find(f"{texts[0]}.bin", context, revision)
        except (NotFoundError, DeniedError):
            raise error from None


def _inspected(
    listings: Sequence[Listing], tokens: TokenOptions, split: str | None, on_bad: OnBad | None
) -> list[TokenFile]:
    """Choose the token files among the listings, and read their headers."""
    # A folder's listing has all that lies beside its files, so those need no request each.
    seen = {file.path: file for found in listings if found.how == "folder" for file in found.files}

    def sibling(file: File, extension: str) -> File | None:
        stem, own = posixpath.splitext(file.path)
        return seen.get(stem + extension) if file.path in seen else file.beside(extension, own)

    def look(file: File) -> TokenFile | DataError:
        try:
            refuse_pointer(file)
            return token_file(file, tokens.dtype, sibling)
        except DataError as error:
            if on_bad is None:
                raise
            on_bad(file, error)
            return error

    files = [
        file for found in listings for file in _in_split(found, _token_files_among(found), split)
    ]
    looked = for_each(look, with_relative_names(files))
    if not (good := [each for each in looked if isinstance(each, TokenFile)]):
        raise next(each for each in looked if isinstance(each, DataError))
    return good


def _token_files_among(found: Listing) -> list[File]:
    """A file that the user named, or else the files with a usual extension, if there are any."""
    if found.how == "file":
        if (path := found.files[0].path).endswith(COMPANIONS):
            raise ArgumentError(f"read: {path} only describes a file of tokens. Name that one.")
        return found.files
    notes = (*COMPANIONS, *_WRITERS_FILES)
    files = [f for f in found.files if not (f.path.endswith(notes) or is_about_the_data(f.name))]
    usual = [file for file in files if file.path.endswith(EXTENSIONS) and not _is_mask(file)]
    if not usual and (found.how == "folder" or not files):
        raise NotFoundError(
            f"read: {found.root} has no such file that ends in {listed(EXTENSIONS)}. "
            "Name token files of another extension with a glob."
        )
    if usual and (others := sorted({f.path for f in files} - {f.path for f in usual})):
        warn(
            f"read: {listed(others, 3)} are not named like token files, and are left out. "
            "Use a glob to say which files are meant."
        )
    return usual or files


def _is_mask(file: File) -> bool:
    """OLMo keeps label masks beside its tokens, with the same extension and no header."""
    return re.search(r"labels?[_-]mask", posixpath.basename(file.path)) is not None


def _in_split(found: Listing, files: list[File], split: str | None) -> list[File]:
    """nanoGPT and llm.c put the tokens for validation beside those for training."""
    by_path = {file.path[len(found.root) + 1 :]: file for file in files}
    splits = splits_by_name(list(by_path)) if found.how == "folder" else {}
    if split is None:
        warn_of_several_splits(found.root, splits)
        return files
    if (paths := paths_of(split, splits)) is None:
        raise ArgumentError(
            f"read: split is {split!r}, but the {found.how} in {found.root} has the splits "
            f"{listed(splits) or 'none'}."
        )
    return [by_path[path] for path in paths]


def _documents(
    files: list[TokenFile], tokens: TokenOptions, selected: ColumnNames, options: Options
) -> Files:
    stored, unindexed = [each.file for each in files], [each for each in files if not each.index]
    source: _DocumentFiles
    if not unindexed:
        table = IndexedDocuments(options, files, selected)
        source = _IndexedDocumentFiles(stored, TOKENS, table.names, {}, table)
    elif tokens.eos is not None:
        stream = DelimitedDocuments(options, files, selected, tokens.eos)
        source = _DelimitedDocumentFiles(stored, TOKENS, stream.names, {}, stream, ErrorPolicy())
    else:
        raise ArgumentError(
            f"read: {unindexed[0].file.path} has no index of its documents. Pass eos=, the id "
            "that ends each, or length= for rows of that many tokens."
        )
    source.tokens, source.token_files = tokens, files
    return source


class _DocumentFiles(Files):
    """What a source of tables or of streamed files needs in addition, to give documents."""

    tokens: TokenOptions
    token_files: Sequence[TokenFile]

    def arguments(self) -> dict[str, Any]:
        return self.tokens.arguments(self.token_files)

    def _signature_of(self, files: Sequence[File]) -> str:
        cut = "index" if self.counted else f"eos {self.tokens.eos}"
        return f"{super()._signature_of(files)}, by {cut}"

    @property
    def schema(self) -> Schema:
        schema: Schema = super().schema  # type: ignore[safe-super]
        has_ids = self.selected is None or "input_ids" in self.selected
        return replace(schema, tokens={"input_ids": self.tokens.pad_id} if has_ids else {})


class _IndexedDocumentFiles(_DocumentFiles, TableFiles):
    """Documents whose boundaries an index states, so that they are counted."""

    def shuffle_advice(self) -> None:
        return None


class _DelimitedDocumentFiles(_DocumentFiles, StreamedFiles):
    """Documents that are found by searching for `eos`."""
