"""The functions that start a pipeline: from files, from Python objects, or from other pipelines."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypeAlias

from numpy.typing import DTypeLike

from feedline import ext
from feedline.data.schema import ColumnNames
from feedline.data.transform import ErrorPolicy
from feedline.errors import ArgumentError, listed
from feedline.ext.registry import reader_of
from feedline.io.formats.arguments import check_text_options
from feedline.io.formats.base import Options
from feedline.io.formats.types import declared_types
from feedline.io.stores.context import CACHE_BYTES, StorageContext
from feedline.io.stores.listing import Location, spelled_out
from feedline.ops import combine
from feedline.ops.columns import Constant
from feedline.ops.mix.sample import mix
from feedline.ops.mix.schedule import Schedule
from feedline.pipeline import Pipeline, Skippable, op_of
from feedline.plan.apply import apply
from feedline.plan.logical import Op
from feedline.plan.read import Read
from feedline.runtime.run import RunOptions
from feedline.runtime.workers import ExecutorChoice
from feedline.sources.extensions.read import open_source
from feedline.sources.extensions.shards import Setting
from feedline.sources.index.read import IndexedRead, index_path
from feedline.sources.objects import open_object
from feedline.sources.opening import ReadCall
from feedline.sources.tokens.options import TOKENS, TokenOptions
from feedline.sources.tokens.read import open_tokens
from feedline.text.labels import filled_alike

Pipelines: TypeAlias = Sequence[Pipeline] | Mapping[str, Pipeline]
Until: TypeAlias = Literal["shortest", "longest", "once", "never"]


def read(
    location: Location,
    *,
    format: str | ext.Format | type[ext.Format | ext.Source] | None = None,
    columns: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    split: str | None = None,
    config: str | None = None,
    revision: str | int | None = None,
    storage_options: Mapping[str, Any] | None = None,
    cache: str | os.PathLike[str] | None = None,
    max_cache_bytes: int = CACHE_BYTES,
    index: str | os.PathLike[str] | None = None,
    index_executor: ExecutorChoice = "threads",
    index_workers: int | None = None,
    on_error: Skippable = "raise",
    max_errors: int | None = None,
    classes: Sequence[str] | None = None,
    encoding: str | None = None,
    delimiter: str | None = None,
    decimal: str | None = None,
    header: int | Sequence[str] | Literal[False] | None = None,
    first_row: int | None = None,
    footer: int | None = None,
    quote: str | Literal[False] | None = None,
    escape: str | None = None,
    nulls: Sequence[str] | None = None,
    multiline: bool = True,
    field: str | None = None,
    orient: Literal["records", "columns", "index", "split", "table", "values"] | None = None,
    pandas_index: Literal["drop", "keep"] | None = None,
    max_record_bytes: int = Options.max_record_bytes,
    max_depth: int = Options.max_depth,
    dtype: DTypeLike | None = None,
    length: int | None = None,
    eos: int | None = None,
    shift: bool = False,
    tail: Literal["pad", "drop"] = "pad",
) -> Pipeline:
    """The rows of a file, a folder, a glob, a URL or a list of those, streamed and not loaded.

    The files are listed now, and a few are looked into, so that mistakes show at once. The same
    files give the same stream wherever they lie, and a state saved on one copy resumes on another.

    Args:
        location: A path, `hf://datasets/owner/name`, or a URL of S3, Google Cloud Storage, Azure,
            a web server or any scheme of fsspec. `{000..127}` stands for a range of numbers.
        format: "text", "json", "csv", "tsv", "parquet", "arrow", "libsvm", "webdataset", "zip",
            "npy" or "npz". By default, the extension's. "files", the default for a tree of images,
            sounds or videos, gives each file's `path`, `folder` and `label`. "metadata" gives the
            rows of the `metadata.csv`, `.jsonl` or `.parquet` in such a tree. "coco" gives an
            image a row, with its `boxes` and `labels`. "tokens" gives the `input_ids` of the
            files of Megatron, nanoGPT, llm.c, OLMo, datatrove and NumPy, a document a row.
            "mds", "delta" and "lance" read a folder of Mosaic's shards or a table. It may also be
            an extension from `feedline.ext`, or the name of one.
        columns: The columns to keep. A row that lacks one has None there.
        types: For some columns, the type to convert them to.
        split, config: The part of a data set on the Hub, or of a folder laid out like one.
        revision: A branch, tag or commit on the Hub. It is resolved to a commit now. Of "delta"
            and "lance": the table's version. By default the latest, or after a resume the state's.
        storage_options: Credentials and an endpoint, if the usual ones will not do; the
            `timeout` in seconds of silence; and the number of `retries` in a row.
        cache: A folder that keeps what is downloaded, up to `max_cache_bytes`. Ranks may share it.
        index: The path of a small file that pins the files and counts their rows. With it nothing
            is listed, `len` is exact, and each rank reads only its share. It is built if absent.
        index_executor, index_workers: What builds it, as `executor` and `workers` of a Loader.
        on_error: "skip" leaves out malformed records and counts them, up to `max_errors`.
        classes: For "files" and "coco": the names of the classes, in the order of their labels.
        encoding: Of text formats. By default UTF-8, or what a byte-order mark says.
        delimiter, decimal: Of CSV. By default they are told from the first lines.
        header: Of CSV: the header's line, from 1. For a file that has none, the columns' names,
            or False to call them `column_1` and so on.
        first_row: Of CSV: the line on which the rows start, if units or a second header come first.
        footer: Of CSV: how many rows to leave out at the end of each file, such as one of totals.
        quote: Of CSV: the mark that encloses a cell, or False if quotation marks are plain text.
        escape: Of CSV: the mark before a quote within a quoted cell. Spark writes a backslash. By
            default such a quote is doubled.
        nulls: Of CSV: the cells that mean None in any column, unless they are quoted.
        multiline: False promises that no CSV cell holds a line break, so that a large file can
            be read and shuffled from many places at once.
        field: Of JSON: the key that holds the rows, if a file is one object.
        orient: Of JSON: the layout, as pandas names it. A plain `to_json()` writes "columns".
        pandas_index: Whether to "drop" or "keep" the unnamed index that pandas writes. By default
            CSV keeps it, with a warning, and `orient` drops it.
        max_record_bytes, max_depth: The limits on one record's size and on JSON's nesting.
        dtype: Of "tokens": their type, such as "uint16", where the files do not state it.
        length: Of "tokens": each row is a window of so many, with the columns that `pack` gives.
        eos: Of "tokens": the id that ends a document. In a window, positions restart after it.
        shift: With `length`: each label is the next token, as in `pack`.
        tail: With `length`: whether the short last window of each file is padded or dropped.
    """
    policy = _policy(on_error, max_errors)
    options = Options(
        declared_types(types),
        encoding,
        delimiter,
        decimal,
        tuple(header) if isinstance(header, list | tuple) else header,  # type: ignore[arg-type]
        multiline,
        max_record_bytes,
        max_depth,
        quote=quote,
        escape=escape,
        first_row=first_row,
        footer=footer,
        nulls=tuple(nulls) if isinstance(nulls, list) else nulls,  # type: ignore[arg-type]
        pandas_index=pandas_index,
        field=field,
        orient=orient,
    )
    selected, locations = _selected(columns), spelled_out(location)
    context = StorageContext(storage_options, cache, max_cache_bytes, sites=locations)
    tokens = TokenOptions(dtype, length, eos, shift, tail)
    skips = None if on_error == "raise" else on_error
    tokens.check_use(format, index=index, config=config, classes=classes, on_error=skips)
    on_hub = None if revision is None else str(revision)
    if format == TOKENS:
        if options.added():
            check_text_options(options, TOKENS)
        return Pipeline(
            Read(open_tokens(locations, context, tokens, selected, options, split, on_hub))
        )
    if index is not None:
        if reader := reader_of(format):
            raise ArgumentError(f"read: index is not for format={reader.name!r}. Leave it out.")
        assert format is None or isinstance(format, str)
        building = RunOptions(index_executor, index_workers)
        where = (locations, context, config, split, on_hub)
        call = IndexedRead(index_path(index), *where, format, selected, options, policy, classes)
        return Pipeline(Read(call.open(call.load(storage_options) or call.build(building))))
    how = (format, selected, options, policy, classes)
    return Pipeline(Read(ReadCall(locations, context, config, split, revision, *how).open()))


def source(
    obj: Any,
    *,
    columns: Sequence[str] | None = None,
    raw: bool = False,
    on_error: Skippable = "raise",
    max_errors: int | None = None,
) -> Pipeline:
    """The rows of something that is already in Python.

    Lists of dicts, dicts of arrays, tables (pandas, Polars, any Arrow stream) and map-style
    datasets (PyTorch, Hugging Face) are counted, and a shuffle permutes them whole. Generator
    functions, iterable datasets and Ray Datasets resume by replay. Dask, Modin and Spark frames
    are computed a partition at a time. `columns` chooses among columns, or names a tuple's values.

    With `raw`, each item of a dataset stays whole, tensors included, in the column `__item__`. A
    Loader then gives the batches of PyTorch's DataLoader, and its `collate` gets those items.

    For a `feedline.ext.Source`, `on_error="skip"` leaves out its bad rows, up to `max_errors`.

    >>> import feedline as fl
    >>> next(fl.source({"x": [1, 2], "y": ["a", "b"]}).rows())
    {'x': 1, 'y': 'a'}
    """
    policy = _policy(on_error, max_errors)
    if isinstance(obj, ext.Source) and not raw:
        return Pipeline(Read(open_source(obj, Setting(_selected(columns), policy, {}))))
    if on_error != "raise":
        raise ArgumentError(
            f"source: on_error is for a feedline.ext.Source, but got {type(obj).__name__}. "
            "Give it to the step that may fail."
        )
    return Pipeline(Read(open_object(obj, _selected(columns), raw=raw)))


def sample(
    pipelines: Pipelines,
    weights: Sequence[float] | Mapping[str, float] | Schedule,
    *,
    until: Until = "longest",
    into: str | None = None,
    unit: Literal["rows", "tokens"] = "rows",
) -> Pipeline:
    """A random mix with exact shares. `into` names a column for each row's source.

    Weights, and the keys of a `Schedule` of them, count rows. With `unit="tokens"` they count the
    `input_ids` of those rows.

    The mix ends when the first source has been seen whole ("shortest"), when all have been
    ("longest"), when each row was seen once ("once"), or "never".

    >>> import feedline as fl
    >>> a, b = fl.source([{"x": "a"}] * 30), fl.source([{"x": "b"}] * 5)
    >>> rows = fl.sample([a, b], [0.75, 0.25]).rows()
    >>> sum(row["x"] == "b" for row in rows)
    10
    """
    return Pipeline(mix(_ops("sample", pipelines, into), weights, until, unit))


def round_robin(
    pipelines: Pipelines, *, until: Until = "longest", into: str | None = None
) -> Pipeline:
    """A row from each pipeline in turn. It ends as `sample` does."""
    return Pipeline(mix(_ops("round_robin", pipelines, into), None, until))


def concat(pipelines: Pipelines, *, into: str | None = None) -> Pipeline:
    """One pipeline after another."""
    return Pipeline(combine.concat(_ops("concat", pipelines, into)))


def zip(pipelines: Pipelines) -> Pipeline:
    """Rows that join the columns of one row from each pipeline. Lengths must be equal."""
    return Pipeline(combine.zipped(_ops("zip", pipelines, None)))


def _ops(step: str, pipelines: Pipelines, into: str | None) -> dict[str, Op]:
    if not isinstance(pipelines, Mapping | list | tuple) or not pipelines:
        raise ArgumentError(
            f"{step} takes a list or a dict of at least one pipeline, but got {pipelines!r:.80}."
        )
    if isinstance(pipelines, Mapping) and not all(n and isinstance(n, str) for n in pipelines):
        raise ArgumentError(f"{step}: names must be strings, but they are {listed(pipelines)}.")
    ops = {}
    for name, each in pipelines.items() if isinstance(pipelines, Mapping) else enumerate(pipelines):
        op = op_of(each, step)
        if into is not None and into in (op.columns or ()):
            raise ArgumentError(f"{step}: into is {into!r}, but {name!r} has such a column.")
        ops[str(name)] = op if into is None else apply(op, Constant(into, name))
    return ops if step == "zip" else filled_alike(step, ops)


def _policy(on_error: Skippable, max_errors: int | None) -> ErrorPolicy:
    remedy = 'Pass on_error="skip" to leave such records out.'
    return ErrorPolicy.checked(on_error, max_errors, ("raise", "skip"), remedy)


def _selected(columns: Sequence[str] | None) -> ColumnNames:
    if columns is None:
        return None
    if isinstance(columns, str) or not len(columns):
        raise ArgumentError(f"columns must be a list of at least one name, but it is {columns!r}.")
    return tuple(dict.fromkeys(columns))
