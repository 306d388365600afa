"""The fluent face: a line or two a step."""

import os
import pickle
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn, TypeAlias, Unpack, overload

import pyarrow as pa
import pyarrow.compute as pc

from feedline import ext, scan
from feedline.cache.cached import cache
from feedline.cache.parquet import write_parquet
from feedline.cache.writer import PART_BYTES, WriteJob
from feedline.data.block import Row
from feedline.data.transform import OnError, Transform
from feedline.errors import ArgumentError, check_int
from feedline.explain import explain
from feedline.media.array import DecodeArray
from feedline.media.audio.step import AudioOptions, DecodeAudio
from feedline.media.augment import Augment
from feedline.media.custom import Decode
from feedline.media.image.options import ImageOptions
from feedline.media.image.step import DecodeImage
from feedline.media.options import MediaOptions
from feedline.media.step import ReadBytes
from feedline.media.video.options import Clip, VideoOptions
from feedline.media.video.step import DecodeVideo
from feedline.ops.batch import batch_by_length
from feedline.ops.buckets import batch_by
from feedline.ops.columns import Drop, Rename, Select
from feedline.ops.filter import Where
from feedline.ops.map import Filter, FlatMap, Map, MapColumns
from feedline.ops.map_batches import map_batches
from feedline.ops.resample import resample
from feedline.ops.row_weights import RowWeights
from feedline.ops.shuffle import shuffle
from feedline.ops.slice import Skip, Take, repeat
from feedline.ops.split import split
from feedline.plan.apply import apply
from feedline.plan.logical import Op
from feedline.plan.passes import with_order
from feedline.preview.classes import classes_of
from feedline.preview.head import head
from feedline.preview.schema import schema_of
from feedline.preview.steps import steps_html, steps_text
from feedline.runtime.run import RunOptions
from feedline.runtime.workers import EXECUTORS, ExecutorChoice
from feedline.tabular.categories import Categories
from feedline.tabular.encoder import Encoder, fit
from feedline.tabular.scale import Scale
from feedline.text.pack import pack
from feedline.text.tokenize import TokenizeOptions, tokenize
from feedline.text.vocabulary import explain_eos, warn_if_vocabularies_differ

Skippable: TypeAlias = Literal["raise", "skip"]


class Pipeline:
    """An immutable, lazy and picklable description of a stream of rows.

    Start one with `read` or `source`. Each method returns a new pipeline.

    >>> import feedline as fl
    >>> numbers = fl.source([{"n": n} for n in range(6)])
    >>> list(numbers.filter(lambda row: row["n"] % 2).take(2).rows())
    [{'n': 1}, {'n': 3}]
    """

    __slots__ = ("_op",)

    def __init__(self, op: Op) -> None:
        self._op = op

    def map(
        self,
        fn: Callable[..., Mapping[str, Any]],
        *,
        rng: bool = False,
        writes: str | Sequence[str] | None = None,
        on_error: OnError = "raise",
        max_errors: int | None = None,
    ) -> "Pipeline":
        """Replace each row with `fn(row)`, or with `fn(row, rng)` and the row's own generator.

        It runs for a rank's own rows only, unless a later step needs its result to know which
        rows there are. `on_error="skip"` is such a step.

        `writes` names all columns that `fn` adds, changes or removes. The others stay, whether or
        not `fn` returns them, and steps that look only at those do not need its result.
        """
        if writes is not None:
            step = MapColumns(fn, writes, rng=rng, on_error=on_error, max_errors=max_errors)
            return self._apply(step)
        return self._apply(Map(fn, rng=rng, on_error=on_error, max_errors=max_errors))

    def filter(
        self,
        fn: Callable[..., object] | pc.Expression,
        *,
        rng: bool = False,
        on_error: Skippable = "raise",
        max_errors: int | None = None,
    ) -> "Pipeline":
        """Keep the rows for which a function, or a `pyarrow.compute` expression, is true."""
        if isinstance(fn, pc.Expression):
            if rng or on_error != "raise" or max_errors is not None:
                raise ArgumentError("filter: an expression takes no rng, on_error or max_errors.")
            return self._apply(Where(fn))
        return self._apply(Filter(fn, rng=rng, on_error=on_error, max_errors=max_errors))

    def flat_map(
        self,
        fn: Callable[..., Iterable[Mapping[str, Any]]],
        *,
        rng: bool = False,
        on_error: Skippable = "raise",
        max_errors: int | None = None,
    ) -> "Pipeline":
        """Replace each row with the rows that `fn(row)` gives."""
        return self._apply(FlatMap(fn, rng=rng, on_error=on_error, max_errors=max_errors))

    def map_batches(
        self,
        fn: Callable[..., Any],
        *,
        format: Literal["numpy", "arrow"] = "numpy",
        batch_rows: int = 1024,
        rowwise: bool = False,
    ) -> "Pipeline":
        """Replace each run of `batch_rows` rows with `fn(columns)`. A class is built once a worker.

        `rowwise=True` promises one row out for each row in, from that row alone. Then `fn` runs
        for a rank's own rows only, on batches of up to `batch_rows` that have the same types.
        """
        return Pipeline(map_batches(self._op, fn, format, batch_rows, rowwise))

    def select(self, *names: str) -> "Pipeline":
        """Keep these columns, in this order. Where possible, the others are not even read."""
        return self._apply(Select(names, self._op.columns))

    def drop(self, *names: str) -> "Pipeline":
        """Leave out these columns. Where all columns are known, these are not even read."""
        return self._apply(Drop(names, self._op.columns))

    def rename(self, mapping: Mapping[str, str]) -> "Pipeline":
        """Rename columns, from old name to new."""
        return self._apply(Rename(mapping, self._op.columns))

    def take(self, n: int) -> "Pipeline":
        """The first `n` rows of each epoch. After `shuffle` they differ by epoch: see `split`."""
        return Pipeline(Take(self._op, check_int("take: n", n, least=0)))

    def skip(self, n: int) -> "Pipeline":
        """Each epoch without its first `n` rows."""
        return Pipeline(Skip(self._op, check_int("skip: n", n, least=0)))

    def repeat(self, times: int | None = None) -> "Pipeline":
        """Several passes as one, or endlessly many. Each has its own order and random numbers."""
        return Pipeline(repeat(self._op, times))

    def shuffle(
        self, window: int | str | None = None, *, spill: str | os.PathLike[str] | None = None
    ) -> "Pipeline":
        """A new order each pass. Rows mix within a window, which draws on all parts of the data.

        `window` is a number of rows, or a size such as "20GB"; by default 256 MiB. What fits it
        is permuted whole. A size above the default lies on local disk, in the folder `spill` or
        else in the Loader's.
        """
        return Pipeline(shuffle(self._op, window, spill))

    def resample(
        self,
        *,
        weights: str | None = None,
        balance: str | None = None,
        rows: int | None = None,
        totals: float | Mapping[Any, float] | None = None,
        passes: int = 1,
        window: int | str | None = None,
        on_error: Skippable = "raise",
        max_errors: int | None = None,
    ) -> "Pipeline":
        """Draw rows anew each epoch, with replacement, and shuffle them in a `window`.

        A row's chance follows the column `weights`, and each class in the column `balance` gets an
        equal share. An epoch has `rows` rows, by default as many as there are, drawn in `passes`
        passes over the data.

        It reads those columns now to add them up, unless `totals` has the sum of the weights, or a
        dict with that of each class.

        >>> import feedline as fl
        >>> pets = fl.source([{"kind": kind} for kind in ["cat"] * 5 + ["dog"]])
        >>> sorted(row["kind"] for row in pets.resample(balance="kind").rows())
        ['cat', 'cat', 'cat', 'dog', 'dog', 'dog']
        """
        return Pipeline(
            resample(
                self._op,
                RowWeights(weights, balance),
                partial(scan.runs, options=RunOptions()),
                rows=rows,
                totals=totals,
                passes=passes,
                window=window,
                on_error=on_error,
                max_errors=max_errors,
            )
        )

    def with_order(self, version: int) -> "Pipeline":
        """The same pipeline, in the order of rows that has this version. That is 1 or 2.

        The default is 2, and a later release may have a better one. With this call, the rows
        never change.
        """
        return Pipeline(with_order(self._op, version))

    @overload
    def split(self, fractions: Sequence[float], *, by: str | None = None) -> list["Pipeline"]: ...
    @overload
    def split(
        self, fractions: Mapping[str, float], *, by: str | None = None
    ) -> dict[str, "Pipeline"]: ...
    def split(self, fractions: Any, *, by: str | None = None) -> Any:
        """Disjoint parts, by a hash of each row's origin or of the column `by`.

        A row is in the same part under every seed and in every epoch.
        """
        if not isinstance(fractions, Mapping):
            return list(map(Pipeline, split(self._op, fractions, by)))
        names = sorted(fractions, key=str)  # So that the order of a config's keys moves no row.
        parts = split(self._op, [fractions[name] for name in names], by)
        return {name: Pipeline(parts[names.index(name)]) for name in fractions}

    def tokenize(
        self,
        tokenizer: Any,
        *,
        column: str | Sequence[str] = "text",
        into: str | Sequence[str] = "input_ids",
        eos: bool | int | str | None = None,
        max_length: int | None = None,
        loss_on: Literal["assistant", "last"] | None = None,
        chat_template: str | None = None,
        template_variables: Mapping[str, Any] | None = None,
        tools: str | None = None,
        prompt: str | None = None,
        system: str | None = None,
        bos: bool | int | str | None = None,
        split_special_tokens: bool = False,
        on_error: OnError = "raise",
        max_errors: int | None = None,
    ) -> "Pipeline":
        """Replace a column of text with its token ids, special tokens included.

        `tokenizer` is a Hub name, a folder, a file, a tokenizer object or "bytes". A document ends
        with the tokenizer's EOS if it has one; `eos` turns that off or names another token, and
        `bos` does the same for its start. `max_length` cuts the text and keeps the special tokens.
        With `split_special_tokens`, the name of a special token in the data is plain text.

        A column of chat messages goes through the tokenizer's chat template, or `chat_template`,
        which also gets `template_variables` and the columns `tools` and `system`. `loss_on` adds
        `labels`, with -100 outside the assistant's replies, or outside the last one.

        With the column `prompt`, `column` is its completion, and only that gets loss. Two columns
        are a preference pair, and each gives `NAME_ids` and `NAME_labels`.

        >>> import feedline as fl
        >>> next(fl.source([{"text": "hi"}]).tokenize("bytes").rows())
        {'input_ids': [104, 105, 256]}
        >>> next(fl.source([{"q": "a", "text": "b"}]).tokenize("bytes", prompt="q").rows())
        {'input_ids': [97, 98, 256], 'labels': [-100, 98, 256]}
        """
        options = TokenizeOptions(
            column=column,
            into=into,
            eos=eos,
            max_length=max_length,
            loss_on=loss_on,
            chat_template=chat_template,
            template_variables=template_variables,
            tools=tools,
            prompt=prompt,
            system=system,
            bos=bos,
            split_special_tokens=split_special_tokens,
            on_error=on_error,
            max_errors=max_errors,
        )
        return Pipeline(tokenize(self._op, tokenizer, options))

    def pack(
        self,
        length: int,
        *,
        mode: Literal["concat", "whole"] = "concat",
        too_long: Literal["raise", "truncate", "split", "skip"] = "raise",
        pad_id: int | None = None,
        shift: bool = False,
        keep: Sequence[str] = (),
    ) -> "Pipeline":
        """Rows of `length` tokens, with `input_ids`, `position_ids` and `labels`.

        "concat" cuts the stream of tokens. "whole" fits whole documents, and treats one that
        cannot fit as `too_long` says. With `shift`, each label is the next token and not the token
        itself.

        `keep` names further columns to carry. They are laid out like `input_ids`, and a document's
        single value, such as a number or a name, is repeated for each of its tokens. Tokens whose
        `attention_mask` is 0 are taken out, and those whose `completion_mask`, `loss_mask` or
        `assistant_masks` is 0 get no loss.

        >>> import feedline as fl
        >>> documents = fl.source([{"input_ids": [5, 6]}, {"input_ids": [7, 8, 9]}])
        >>> for row in documents.pack(3).rows():
        ...     print(row)
        {'input_ids': [5, 6, 7], 'position_ids': [0, 1, 0], 'labels': [-100, 6, -100]}
        {'input_ids': [8, 9, 0], 'position_ids': [0, 1, 0], 'labels': [-100, 9, -100]}
        """
        warn_if_vocabularies_differ(self._op)
        return Pipeline(pack(self._op, length, mode, too_long, pad_id, shift, keep))

    def batch_by_length(
        self,
        column: str,
        *,
        max_total: float,
        too_long: Skippable = "raise",
        window: int | None = None,
    ) -> "Pipeline":
        """Group rows of similar length, so that rows x longest is at most `max_total`.

        The column holds sequences, or numbers such as durations. `window` rows are sorted at a
        time. Load with `batch_size=None`. Later transforms still see single rows, while `take`,
        `shuffle`, mixes and `count` see groups.

        >>> import feedline as fl
        >>> clips = fl.source([{"seconds": n} for n in (1, 5, 2, 4, 1)])
        >>> loader = fl.Loader(clips.batch_by_length("seconds", max_total=10), batch_size=None)
        >>> sorted(batch["seconds"].tolist() for batch in loader)
        [[2, 1, 1], [5, 4]]
        """
        return Pipeline(batch_by_length(self._op, column, max_total, too_long, window))

    def batch_by(
        self,
        key: str,
        size: int | Mapping[Any, int],
        *,
        last: Literal["keep", "drop"] = "keep",
        window: int | None = None,
        on_error: Skippable = "raise",
        max_errors: int | None = None,
    ) -> "Pipeline":
        """Group rows that are equal in the column `key`: `size` rows, or a dict has each key's.

        A batch comes as soon as it is full. One that is still short `window` rows after its first,
        or at the end of the pass, is kept or dropped as `last` says. Load with `batch_size=None`.

        >>> import feedline as fl
        >>> rows = fl.source([{"n": n, "shape": shape} for n, shape in enumerate("wtwwt")])
        >>> [batch["n"].tolist() for batch in fl.Loader(rows.batch_by("shape", 2), None)]
        [[0, 2], [1, 4], [3]]
        """
        return Pipeline(batch_by(self._op, key, size, last, window, on_error, max_errors))

    def read_bytes(
        self, column: str, *, into: str | None = None, **options: Unpack[MediaOptions]
    ) -> "Pipeline":
        """Replace a column of paths or URLs with the files' bytes, or put those `into` a new one.

        A relative path starts at its table's folder. Many files are fetched at once, each on one
        rank only. `MediaOptions` lists the options, among them `on_error` and `storage_options`.
        """
        return self._apply(ReadBytes(self._op, column, into, options))

    def decode_image(
        self,
        column: str,
        *,
        into: str | None = None,
        size: int | tuple[int, int] | str | None = None,
        crop: Literal["center", "random"] | None = None,
        flip: bool = False,
        **options: Unpack[ImageOptions],
    ) -> "Pipeline":
        """Decode a column of paths, URLs or bytes to upright RGB: `uint8`, height x width x 3.

        The whole image, its centre, or a random part is resized to `size`, with antialiasing.
        `flip` mirrors half of the images. `ImageOptions` lists the other options, such as `mask`
        and `boxes`.
        """
        return self._apply(DecodeImage(self._op, column, into, size, crop, flip, options))

    def decode_audio(
        self,
        column: str,
        *,
        into: str | None = None,
        sample_rate: int | None = None,
        mono: bool = True,
        **options: Unpack[AudioOptions],
    ) -> "Pipeline":
        """Decode a column of paths, URLs or bytes to `float32` samples, channels first unless mono.

        Without `sample_rate`, each clip keeps its own, given in the column `<into>_sample_rate`.
        `AudioOptions` lists the other options, such as `offset`, `duration` and `crop` for a part.
        """
        return self._apply(DecodeAudio(self._op, column, into, sample_rate, mono, options))

    def decode_video(
        self,
        column: str,
        *,
        into: str | None = None,
        frames: int | None = None,
        fps: float | None = None,
        offset: float | str | None = None,
        duration: float | str | None = None,
        clip: Clip | None = None,
        size: int | tuple[int, int] | None = None,
        crop: Literal["center", "random"] | None = None,
        flip: bool = False,
        **options: Unpack[VideoOptions],
    ) -> "Pipeline":
        """Decode a column of paths, URLs or bytes to `uint8`, frames x height x width x 3.

        `offset` and `duration` choose a segment: seconds, or the name of a column. `frames` frames
        are taken from it, `fps` a second, where `clip` says. All get one crop and flip.
        `VideoOptions` lists the other options.
        """
        return self._apply(
            DecodeVideo(
                self._op,
                column,
                into,
                frames,
                fps,
                offset,
                duration,
                clip,
                size,
                crop,
                flip,
                options,
            )
        )

    def decode_array(
        self,
        column: str,
        *,
        into: str | None = None,
        arrays: str | Sequence[str] | None = None,
        **options: Unpack[MediaOptions],
    ) -> "Pipeline":
        """Decode a column of paths, URLs or bytes of `.npy` files to their arrays.

        An `.npz` file gives a dict. `arrays` names one of its arrays to take, or several that
        become columns.
        """
        return self._apply(DecodeArray(self._op, column, into, arrays, options))

    def decode(
        self,
        column: str,
        decoder: ext.Decoder | str,
        *,
        into: str | None = None,
        **options: Unpack[MediaOptions],
    ) -> "Pipeline":
        """Decode a column of paths, URLs or bytes with a `feedline.ext.Decoder`, or its name."""
        return self._apply(Decode(self._op, column, decoder, into, options))

    def augment(
        self,
        transform: Callable[..., Any],
        columns: str | Sequence[str] | Mapping[str, str],
        *,
        into: str | Sequence[str] | None = None,
        channels_first: bool | None = None,
        on_error: OnError = "raise",
        max_errors: int | None = None,
    ) -> "Pipeline":
        """Run a torchvision v2 or albumentations transform on these columns, all in one call.

        Its random numbers come from the row, the seed and the epoch, on any workers.

        `columns` maps each to "image", "video", "mask", "masks", "boxes", "labels" or "keypoints";
        a plain name is an image. Images come out as the library makes them: channels first from
        torchvision, last from albumentations. `into` names new columns, and with more names than
        columns makes several views.
        """
        step = Augment(self._op, transform, columns, into, channels_first, on_error, max_errors)
        return self._apply(step)

    def rows(
        self, seed: int = 0, *, executor: ExecutorChoice = "threads", workers: int | None = None
    ) -> Iterator[Row]:
        """The stream of a Loader's first epoch, as dicts of plain Python values."""
        return scan.rows(self._op, check_int("seed", seed, least=0), RunOptions(executor, workers))

    def head(self, n: int = 5, *, seed: int = 0) -> list[Row]:
        """The first `n` of `rows`, in a list that shows as a table: in a notebook, with pictures.

        >>> import feedline as fl
        >>> fl.source({"x": [1, 2, 3]}).repeat().head(2) == [{"x": 1}, {"x": 2}]
        True
        """
        return head(self._op, check_int("head: n", n, least=0), check_int("seed", seed, least=0))

    @property
    def schema(self) -> pa.Schema:
        """The columns after all steps. Where only rows can tell, as after a `map`, a few are run.

        Its metadata has, as JSON: `sampled`, the columns whose type later rows need not have;
        `unknown`, those with no Arrow type; and `all_columns`, false if rows may have others.
        """
        return schema_of(self._op)

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes in the order of their labels, or None if no source has any.

        It raises if sources disagree, or if a step has dropped or rewritten the labels. It warns if
        a function may have.
        """
        return classes_of(self._op)

    def count(
        self, seed: int = 0, *, executor: ExecutorChoice = "threads", workers: int | None = None
    ) -> int:
        """The rows of the first epoch: from stored counts if possible, else by running it."""
        return scan.count(self._op, check_int("seed", seed, least=0), RunOptions(executor, workers))

    def fit(
        self,
        *encoders: Scale | Categories | Encoder,
        seed: int = 0,
        executor: ExecutorChoice = "threads",
        workers: int | None = None,
    ) -> Encoder:
        """One encoder that applies these in turn. Give it to `map_batches`.

        `Scale` and `Categories` are learned in one pass, from what the encoders before them give.
        """
        seed = check_int("seed", seed, least=0)
        blocks = partial(scan.blocks, options=RunOptions(executor, workers), seed=seed)
        return fit(self._op, encoders, blocks)

    def cache(
        self,
        folder: str | os.PathLike[str],
        *,
        seed: int = 0,
        key: str | None = None,
        part_bytes: int = PART_BYTES,
        executor: ExecutorChoice = "threads",
        workers: int | None = None,
    ) -> "Pipeline":
        """Run the first epoch now, unless `folder` has it, and read those rows from there on.

        The result is counted, and has the same rows in the same order. A change in a source, a
        step, a function or a value that it uses makes a new cache beside the old. With `key`,
        that string stands for all code instead. Ranks may call it at once, and a rerun after a
        kill skips finished parts.
        """
        job = WriteJob("cache", self._op, seed, key, part_bytes, RunOptions(executor, workers))
        return Pipeline(cache(job, folder))

    def write_parquet(
        self,
        folder: str | os.PathLike[str],
        *,
        types: Mapping[str, Any] | None = None,
        compression: str = "zstd",
        overwrite: bool = False,
        seed: int = 0,
        key: str | None = None,
        part_bytes: int = PART_BYTES,
        executor: ExecutorChoice = "threads",
        workers: int | None = None,
    ) -> list[Path]:
        """Write the first epoch, in order, as files of about `part_bytes` before compression.

        Each file is whole or absent, and `_SUCCESS` comes last. A rerun skips finished files, as
        `cache` does. Another pipeline's output is replaced only with `overwrite`.
        """
        job = WriteJob(
            "write_parquet", self._op, seed, key, part_bytes, RunOptions(executor, workers)
        )
        return write_parquet(job, folder, types, compression, overwrite)

    def to_ray(self, seed: int = 0) -> Any:
        """The first epoch as a lazy Ray Dataset, in order. Many tasks read a counted pipeline."""
        from feedline.integrations.ray import to_ray

        return to_ray(self, seed)

    def explain(self) -> str:
        """The steps, which of them every rank must run, and the tokenizer's back end and EOS."""
        return "\n".join([explain(self._op), *explain_eos(self._op)])

    def __iter__(self) -> NoReturn:
        raise ArgumentError(
            "Iterate over pipeline.rows(), or over fl.Loader(pipeline, batch_size)."
        )

    def __repr__(self) -> str:
        return steps_text(self._op)

    def _repr_html_(self) -> str:
        return steps_html(self._op)

    def __reduce__(self) -> tuple[Any, ...]:
        import cloudpickle  # It takes lambdas, which pickle does not.

        return _unpickle, (cloudpickle.dumps(self._op),)

    def _apply(self, transform: Transform) -> "Pipeline":
        return Pipeline(apply(self._op, transform))


def _ray_executor() -> Executor:
    from feedline.integrations.ray import executor

    return executor()


EXECUTORS["ray"] = _ray_executor


def _unpickle(op: bytes) -> Pipeline:
    return Pipeline(pickle.loads(op))


def op_of(pipeline: object, user: str) -> Op:
    if not isinstance(pipeline, Pipeline):
        raise ArgumentError(
            f"{user} takes a pipeline, but got {type(pipeline).__name__}. "
            "Start one with fl.read or fl.source."
        )
    return pipeline._op
