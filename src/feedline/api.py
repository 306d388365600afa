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
from feedline.sources.extensions.shards import ReadSettings
from feedline.sources.index.read import IndexedRead, index_path
from feedline.sources.objects.dispatch import open_object
from feedline.sources.read import ReadCall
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
    """Start a pipeline from files: one file, a folder, a glob, a URL, or a list of those.

    The files are listed at once, and the start of a few is read, so that mistakes show early. The
    rows are streamed later, when the pipeline runs. The same files give the same stream wherever
    they lie, so a state that was saved on one copy of the data resumes on another.

    Args:
        location: A path, a glob, `hf://datasets/owner/name`, a URL, or a list of those. A URL may
            be of S3, Google Cloud Storage, Azure, a web server or any scheme that fsspec knows.
            `{000..127}` stands for a range of numbers.
        format: How to read the files. None chooses by their extensions. The formats of records are
            `"text"`, `"json"`, `"csv"`, `"tsv"`, `"parquet"`, `"arrow"`, `"libsvm"`,
            `"webdataset"`, `"zip"`, `"npy"` and `"npz"`. `"files"` gives a row for each file, with
            the columns `path`, `folder` and `label`, and is chosen for a tree of images, sounds or
            videos. `"metadata"` gives the rows of the `metadata.csv`, `.jsonl` or `.parquet` files
            in such a tree. `"coco"` gives a row for each image, with its `boxes` and `labels`.
            `"tokens"` gives the `input_ids` in the token files of Megatron, nanoGPT, llm.c, OLMo,
            datatrove and NumPy. `"delta"`, `"lance"` and `"mds"` read a folder that holds a table
            or Mosaic's shards. It may also be your own `ext.Format`, the class of your own
            `ext.Source`, or the registered name of either.
        columns: The columns to keep. A row that lacks one of them has None there. None keeps all.
        types: A dict from a column's name to the type that its values are converted to.
        split: The split to read, of a data set on the Hub or of a folder that is laid out like
            one. For `"delta"`, `"lance"` and `"mds"` it names a subfolder.
        config: The config to read, of such a data set. None is its default config.
        revision: On the Hub, a branch, a tag or a commit, which is resolved to a commit at once.
            For `"delta"` and `"lance"`, the table's version. There, None is the latest version,
            or after a resume the version that the state was saved at.
        storage_options: Credentials and an endpoint, if the environment does not provide them.
            It also takes `timeout`, the seconds for which a server may be silent, and `retries`,
            the number of retries in a row.
        cache: A folder in which downloaded bytes are kept. Ranks may share it. None keeps nothing.
            To keep processed rows, use `Pipeline.cache`.
        max_cache_bytes: The most that the `cache` folder may hold.
        index: The path or URL of a small file that pins the list of files and counts their rows.
            With an index nothing is listed, `len` is exact, and each rank reads only its share.
            A missing index is built, unless this is a URL.
        index_executor: Where a missing index is built. It takes the values of a Loader's
            `executor`.
        index_workers: How many workers build it. None is this rank's share of the CPUs, up to 16.
        on_error: What a malformed record does. `"raise"` stops the run, and `"skip"` leaves the
            record out and counts it. A network that fails after all retries always raises.
        max_errors: The most records that `on_error="skip"` may leave out. None is no limit.
        classes: For `"files"` and `"coco"`: the names of the classes, in the order of their
            labels. None sorts the folders by name, or COCO's categories by id. With `split`, a
            tree gets the classes of its `train` split.
        encoding: For text formats: the character encoding. None is UTF-8, or what a byte-order
            mark says.
        delimiter: For CSV: the character between cells. None detects it from the first lines.
        decimal: For CSV: the decimal mark. None detects it from the first lines.
        header: For CSV: the number of the header's line, counted from 1. For a file without a
            header, give the columns' names, or False to call them `column_1`, `column_2` and so on.
        first_row: For CSV: the number of the line on which the rows start, if a line of units or a
            second header comes before them.
        footer: For CSV: how many rows to leave out at the end of each file, such as a row of
            totals.
        quote: For CSV: the character that encloses a cell, or False if quotation marks are plain
            text.
        escape: For CSV: the character that comes before a quote within a quoted cell. Spark writes
            a backslash there. None means that such a quote is doubled.
        nulls: For CSV: the cells that stand for None in any column, unless they are quoted.
        multiline: For CSV: False promises that no cell holds a line break. A large file can then
            be entered midway, and so be read and shuffled from many places at once.
        field: For JSON: the key that holds the rows, if each file is one object.
        orient: For JSON: the layout, as pandas names it. A plain `to_json()` writes `"columns"`.
        pandas_index: Whether to `"drop"` or `"keep"` the unnamed index that pandas writes. With
            None, CSV keeps it and warns, and JSON with an `orient` drops it.
        max_record_bytes: The size of the largest record that is accepted.
        max_depth: For JSON: the deepest nesting that is accepted.
        dtype: For `"tokens"`: the type of the ids, such as `"uint16"`, if the files do not state
            it.
        length: For `"tokens"`: makes each row a window of this many tokens, with the columns that
            `Pipeline.pack` gives. With None, each row is a document.
        eos: For `"tokens"`: the id that ends a document. In a window, positions restart after it.
        shift: With `length`: makes each label the next token, as in `Pipeline.pack`.
        tail: With `length`: whether the short last window of each file is padded (`"pad"`) or left
            out (`"drop"`).

    Example:
        >>> import feedline as fl, pathlib, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = pathlib.Path(folder, "pets.json").write_text('[{"name": "Rex", "age": 3}]')
        ...     list(fl.read(folder).rows())
        [{'name': 'Rex', 'age': 3}]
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
    """Start a pipeline from something that is already in Python.

    Every rank must pass the same, whole object, since the Loader does the sharding. What a shuffle
    and a resume do depends on the kind of object:

    - Lists, dicts of arrays, tables (pandas, Polars, Arrow) and map-style datasets (PyTorch,
      Hugging Face) have a length. A shuffle permutes all their rows, and a resume starts at its
      row.
    - Generator functions, iterable datasets, Polars lazy frames and Ray Datasets are read from
      their start. They must give the same rows each time, because a resume replays them.
    - Dask, Modin and Spark frames are computed one partition at a time.

    Args:
        obj: One of the objects above, or your own `ext.Source`.
        columns: The columns to keep. If the items are tuples, the names of their values. None keeps
            all columns.
        raw: Keeps each item of a dataset whole, tensors included, in the column `__item__`. A
            Loader then gives the batches that PyTorch's DataLoader would, and its `collate`
            function gets those items.
        on_error: Only for an `ext.Source`. `"raise"` stops the run at a bad row, and `"skip"`
            leaves the row out and counts it.
        max_errors: The most rows that `on_error="skip"` may leave out. None is no limit.

    Example:
        >>> import feedline as fl
        >>> next(fl.source({"x": [1, 2], "y": ["a", "b"]}).rows())
        {'x': 1, 'y': 'a'}
    """
    policy = _policy(on_error, max_errors)
    if isinstance(obj, ext.Source) and not raw:
        return Pipeline(Read(open_source(obj, ReadSettings(_selected(columns), policy, {}))))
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
    """Mix pipelines at random, giving each an exact share of the rows.

    If some of the pipelines have `labels`, `position_ids` or a mask beside `input_ids`, the others
    get those columns as `Pipeline.pack` would make them. If only a function of yours makes such a
    column, a row gets it when another row of its batch has it, and a warning tells you if some
    batches have `labels` and others do not.

    Args:
        pipelines: A list of pipelines, or a dict of them by name.
        weights: A weight for each pipeline, in a list or in a dict by name, or a `Schedule` of
            weights that change. They need not add up to 1.
        until: When the mix ends. `"longest"` ends it when every pipeline has been seen whole, and
            the shorter ones repeat. `"shortest"` ends it when the first pipeline ends, and in the
            next epoch the others continue where they stopped. With `"once"`, a finished pipeline
            drops out, so that each row appears once. With `"never"`, the mix is endless.
        into: The name of a new column that says which pipeline each row came from. It holds the
            pipeline's name, or its index in the list. None adds no column.
        unit: What the weights, and the keys of a `Schedule`, count. `"tokens"` counts the
            `input_ids` of the rows. The pipelines then take turns, and rows that have
            no token are left out.

    Example:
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
    """Mix pipelines by taking one row from each in turn.

    Columns beside `input_ids`, such as `labels`, are filled in as they are by `sample`.

    Args:
        pipelines: A list of pipelines, or a dict of them by name.
        until: When the mix ends: `"longest"`, `"shortest"`, `"once"` or `"never"`, as in `sample`.
        into: The name of a new column that says which pipeline each row came from. It holds the
            pipeline's name, or its index in the list. None adds no column.

    Example:
        >>> import feedline as fl
        >>> a, b = fl.source({"x": [1, 2, 3]}), fl.source({"x": [10]})
        >>> [row["x"] for row in fl.round_robin([a, b]).rows()][:4]
        [1, 10, 2, 10]
    """
    return Pipeline(mix(_ops("round_robin", pipelines, into), None, until))


def concat(pipelines: Pipelines, *, into: str | None = None) -> Pipeline:
    """Give all rows of the first pipeline, then all rows of the second, and so on.

    A shuffle that follows draws on all of the pipelines at once. Only the last one may be endless.
    Columns beside `input_ids`, such as `labels`, are filled in as they are by `sample`.

    Args:
        pipelines: A list of pipelines, or a dict of them by name.
        into: The name of a new column that says which pipeline each row came from. It holds the
            pipeline's name, or its index in the list. None adds no column.

    Example:
        >>> import feedline as fl
        >>> a, b = fl.source({"x": [1, 2, 3]}), fl.source({"x": [10]})
        >>> list(fl.concat({"a": a, "b": b}, into="origin").rows())[2:]
        [{'x': 3, 'origin': 'a'}, {'x': 10, 'origin': 'b'}]
    """
    return Pipeline(combine.concat(_ops("concat", pipelines, into)))


def zip(pipelines: Pipelines) -> Pipeline:
    """Join pipelines side by side: each row has the columns of one row from every pipeline.

    The pipelines must be equally long, unless they are endless, and their columns must have
    different names.

    Args:
        pipelines: A list of pipelines, or a dict of them by name.

    Example:
        >>> import feedline as fl
        >>> list(fl.zip([fl.source({"x": [1, 2]}), fl.source({"y": ["a", "b"]})]).rows())
        [{'x': 1, 'y': 'a'}, {'x': 2, 'y': 'b'}]
    """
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
