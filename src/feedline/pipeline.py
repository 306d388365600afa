"""`Pipeline`: the public steps, and their documentation. Each hands its work to another module."""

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
    """A description of a stream of rows: where they come from, and the steps that they pass.

    Start one with `read` or `source`. A pipeline never changes: each step returns a new one. No
    step runs until rows are asked for. A row is a dict. Pipelines can be pickled.

    Example:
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
        """Replace each row with `fn(row)`.

        Each rank calls `fn` for its own rows only, unless a later step such as `filter` needs the
        result to decide which rows exist. `on_error="skip"` has that effect too. A row holds Python
        values, so numbers come out 64 bits wide; `map_batches` keeps narrower types.

        Args:
            fn: A function from a dict to a dict. It may run in any order, and again after a resume.
            rng: Call `fn(row, rng)`, with a NumPy generator that belongs to the row. Its numbers
                change with the seed and the epoch, and are the same on any ranks and workers.
            writes: All columns that `fn` adds, changes or removes. The other columns are kept,
                whether or not `fn` returns them. Steps that look only at those do not wait for
                `fn`, so it can still run on one rank for each row.
            on_error: "raise" stops the run at an exception in `fn`, and "skip" leaves the row out.
                "mask" puts a copy of a good row in its place, and sets the batch's column `valid`
                to False there.
            max_errors: The most bad rows to let pass before the run stops. None is no limit.

        Example:
            >>> import feedline as fl
            >>> list(fl.source({"n": [1, 2]}).map(lambda row: {"square": row["n"] ** 2}).rows())
            [{'square': 1}, {'square': 4}]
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
        """Keep the rows for which a function or an expression is true.

        Every rank runs the test on all rows, so that all ranks agree on the stream. The pipeline's
        length is then unknown until it has run.

        Args:
            fn: A function of a row, or a `pyarrow.compute` expression. An expression is much
                faster, and takes none of the other arguments.
            rng: Call `fn(row, rng)`, with a NumPy generator that belongs to the row. Its numbers
                change with the seed and the epoch, and are the same on any ranks and workers.
            on_error: "raise" stops the run at an exception in `fn`, and "skip" leaves the row out.
            max_errors: The most bad rows to let pass before the run stops. None is no limit.

        Example:
            >>> import feedline as fl
            >>> import pyarrow.compute as pc
            >>> list(fl.source({"n": [1, 5, 9]}).filter(pc.field("n") > 3).rows())
            [{'n': 5}, {'n': 9}]
        """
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
        """Replace each row with any number of rows.

        Every rank calls `fn` for all rows, so that all ranks agree on the stream.

        Args:
            fn: A function that takes a row, and returns or yields dicts.
            rng: Call `fn(row, rng)`, with a NumPy generator that belongs to the row. Its numbers
                change with the seed and the epoch, and are the same on any ranks and workers.
            on_error: "raise" stops the run at an exception in `fn`, and "skip" leaves the row out.
            max_errors: The most bad rows to let pass before the run stops. None is no limit.
        """
        return self._apply(FlatMap(fn, rng=rng, on_error=on_error, max_errors=max_errors))

    def map_batches(
        self,
        fn: Callable[..., Any],
        *,
        format: Literal["numpy", "arrow"] = "numpy",
        batch_rows: int = 1024,
        rowwise: bool = False,
    ) -> "Pipeline":
        """Transform many rows at a time, as columns.

        Args:
            fn: A function from columns to columns, an `Encoder` or a tree model. It may also be a
                class whose instances are such functions; each worker then builds one instance.
            format: With "numpy", `fn` gets a dict of arrays. With "arrow", it gets a table.
            batch_rows: The number of rows in each call. With `rowwise`, it is an upper limit.
            rowwise: True promises that `fn` returns one row for each row, computed from that row
                alone. Each rank then calls `fn` for its own rows only, and the pipeline keeps its
                length. The rows of one call have the same types.

        Example:
            >>> import feedline as fl
            >>> numbers = fl.source({"n": [1, 2, 3]})
            >>> list(numbers.map_batches(lambda batch: {"n": batch["n"] * 10}, rowwise=True).rows())
            [{'n': 10}, {'n': 20}, {'n': 30}]
        """
        return Pipeline(map_batches(self._op, fn, format, batch_rows, rowwise))

    def select(self, *names: str) -> "Pipeline":
        """Keep only these columns, in this order. Where possible, the others are not even read.

        Args:
            *names: The columns to keep.
        """
        return self._apply(Select(names, self._op.columns))

    def drop(self, *names: str) -> "Pipeline":
        """Leave out these columns. A row need not have them.

        If all columns are known, as in Parquet, the dropped ones are not read, and an unknown name
        is an error. Otherwise a name that the first rows lack draws a warning. After a `map`, only
        a name that resembles a known column does.

        Args:
            *names: The columns to leave out.
        """
        return self._apply(Drop(names, self._op.columns))

    def rename(self, mapping: Mapping[str, str]) -> "Pipeline":
        """Rename columns.

        Args:
            mapping: A dict from old names to new names.
        """
        return self._apply(Rename(mapping, self._op.columns))

    def take(self, n: int) -> "Pipeline":
        """Keep the first `n` rows of each epoch.

        After a `shuffle`, these are other rows in each epoch. To hold data out, use `split`.

        Args:
            n: The number of rows to keep.
        """
        return Pipeline(Take(self._op, check_int("take: n", n, least=0)))

    def skip(self, n: int) -> "Pipeline":
        """Leave out the first `n` rows of each epoch.

        Args:
            n: The number of rows to leave out.
        """
        return Pipeline(Skip(self._op, check_int("skip: n", n, least=0)))

    def repeat(self, times: int | None = None) -> "Pipeline":
        """Join several passes over the data into one.

        Each pass has its own order and random numbers.

        Args:
            times: The number of passes. None makes the pipeline endless.
        """
        return Pipeline(repeat(self._op, times))

    def shuffle(
        self, window: int | str | None = None, *, spill: str | os.PathLike[str] | None = None
    ) -> "Pipeline":
        """Put the rows in a new random order for each pass. The Loader's `seed` decides the order.

        Data that fits the window, and data that can be read by position such as a list, is shuffled
        completely. Larger data is read from many places at once, and shuffled one window at a time.

        Args:
            window: The size of the shuffle buffer: a number of rows, or a size such as "20GB". None
                is 256 MiB. A window that is larger than that is kept on local disk.
            spill: The folder for a window on disk. None is the Loader's `spill`.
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
        """Draw rows with replacement, anew for each epoch, and shuffle them.

        Args:
            weights: A column of weights. A row's chance is proportional to its weight.
            balance: A column of classes. Each class gets an equal share of the rows.
            rows: The number of rows in an epoch. None is as many as the data has.
            totals: The sum of the weights, or a dict with the sum for each class. With None, those
                columns are read and added up when this method is called.
            passes: The number of passes over the data that an epoch is drawn from.
            window: The window of the shuffle, as for `shuffle`.
            on_error: "raise" stops the run at a missing or invalid weight or class, and "skip"
                leaves the row out.
            max_errors: The most bad rows to let pass before the run stops. None is no limit.

        Example:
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
        """Pin the order of rows, so that no later release of feedline changes it.

        A later release may shuffle better by default. A saved state always resumes in its own
        order.

        Args:
            version: 1 is the order of feedline 0.1.0, and 2 is the current default.
        """
        return Pipeline(with_order(self._op, version))

    @overload
    def split(self, fractions: Sequence[float], *, by: str | None = None) -> list["Pipeline"]: ...
    @overload
    def split(
        self, fractions: Mapping[str, float], *, by: str | None = None
    ) -> dict[str, "Pipeline"]: ...
    def split(self, fractions: Any, *, by: str | None = None) -> Any:
        """Split the rows into disjoint parts, such as a training and a validation set.

        A hash decides each row's part. So the sizes are approximate, and a row is in the same part
        under every seed and in every epoch. Adding files can move rows to another part, unless you
        pass `by` or read with an index.

        Args:
            fractions: The share of each part, as a list or a dict. They must add up to 1.
            by: A column to hash, so that rows with equal values stay together: a user's id, or the
                query id of ranking data. With None, the row's file and position are hashed.

        Returns:
            A pipeline for each part, as a list or a dict like `fractions`.

        Example:
            >>> import feedline as fl
            >>> train, valid = fl.source({"n": list(range(1000))}).split([0.9, 0.1])
            >>> train.count() + valid.count()
            1000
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
        """Replace a column of text or of chat messages with token ids, special tokens included.

        Chat messages are rendered with the tokenizer's chat template first.

        Args:
            tokenizer: A name on the Hugging Face Hub, a folder, a `tokenizer.json`, a file of
                tiktoken or sentencepiece, or a tokenizer object of those libraries or of
                Transformers. "bytes" gives the UTF-8 bytes, with 256 as the EOS.
            column: The column to tokenize. Two columns are a preference pair, and each gives
                `NAME_ids` and `NAME_labels`.
            into: The column that takes its place. A column named "labels" is padded with -100.
            eos: With None, a document ends with the tokenizer's EOS, and a chat ends as its
                template says. A guessed or missing EOS draws a warning. False adds no EOS, and an
                id or a string names another token.
            max_length: The most tokens in a row. Longer text is cut, and keeps its special tokens.
            loss_on: Adds `labels` for a chat. With "assistant", they are -100 outside the
                assistant's replies. With "last", they are -100 outside the last reply.
            chat_template: A Jinja template to use in place of the tokenizer's.
            template_variables: Further values for the chat template.
            tools: A column of tool schemas, for the chat template.
            prompt: A column of prompts, which `column` completes. It adds `labels`, with -100 on
                the prompt.
            system: A column of system prompts, for chats that have none.
            bos: With None, a document starts as its tokenizer starts one, and never with two BOS.
                False adds no BOS. True, an id or a string adds one.
            split_special_tokens: Treat the name of a special token in the data as plain text.
            on_error: "raise" stops the run at a cell that is no text or chat, or that the template
                refuses, and "skip" leaves the row out. "mask" puts a copy of a good row in its
                place, and sets the batch's column `valid` to False there.
            max_errors: The most bad rows to let pass before the run stops. None is no limit.

        Example:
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
        """Pack tokenized documents into rows of `length` tokens.

        Each row has `input_ids`, `position_ids` and `labels`. Positions restart with each document
        and each row, and wherever a document's own `position_ids` restart. `labels` is -100 on
        padding and on the first token of each document and row.

        Masks in the input are obeyed. Tokens whose `attention_mask` is 0 are taken out. Tokens
        whose `completion_mask`, `loss_mask` or `assistant_masks` is 0 get no loss.

        Args:
            length: The number of tokens in a row.
            mode: "concat" joins all documents and cuts them into rows. "whole" never cuts a
                document: it fits several into each row, and pads the rest.
            too_long: What `mode="whole"` does with a document that is longer than a row: "raise",
                "truncate", "split" or "skip".
            pad_id: The id for padding. None is the tokenizer's, or else 0.
            shift: Make each label the next token, with -100 on a document's last token. If a
                document goes on in the next row, that row's first token is the label. Such rows
                cannot be packed again, or mixed with rows whose labels are not shifted.
            keep: Further columns to carry. A column with a value for each token is laid out like
                `input_ids`. A document's single number or string, such as the name of its source,
                is repeated for each of its tokens. Padding has 0 there, or None among strings.

        Example:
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
        """Group rows of similar length into batches, so that little is padded.

        Load the result with `batch_size=None`. Later transforms still see single rows, while
        `take`, `shuffle`, mixes and `count` see whole batches.

        Args:
            column: A column of sequences, or of numbers such as durations.
            max_total: The limit on a batch's number of rows times its longest row.
            too_long: For a row that is longer than `max_total` by itself: "raise" or "skip".
            window: The number of rows that are sorted at a time. With None it is up to 8,192.

        Example:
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
        """Group rows that have the same key into batches, such as images of one aspect ratio.

        A batch is delivered as soon as it is full. Load the result with `batch_size=None`.

        Args:
            key: The column whose value the rows of a batch share.
            size: The number of rows in a batch, or a dict with that number for each key.
            last: Whether to "keep" or "drop" a batch that is not full at the end of a pass, or
                `window` rows after its first row.
            window: How many rows may pass while a batch waits to fill. With None, it follows
                from the size of the rows and of a batch.
            on_error: "raise" stops the run at a missing or invalid key, and "skip" leaves the row
                out.
            max_errors: The most bad rows to let pass before the run stops. None is no limit.

        Example:
            >>> import feedline as fl
            >>> rows = fl.source([{"n": n, "shape": shape} for n, shape in enumerate("wtwwt")])
            >>> [batch["n"].tolist() for batch in fl.Loader(rows.batch_by("shape", 2), None)]
            [[0, 2], [1, 4], [3]]
        """
        return Pipeline(batch_by(self._op, key, size, last, window, on_error, max_errors))

    def read_bytes(
        self, column: str, *, into: str | None = None, **options: Unpack[MediaOptions]
    ) -> "Pipeline":
        """Fetch the files that a column names, as bytes.

        Many files are fetched at once, and each only by the rank that needs it.

        Args:
            column: A column of paths, URLs or bytes. A cell that is a list of those gives a list.
            into: The name of a new column for the result. With None, the result replaces `column`.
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
        """Decode images to upright RGB arrays: `uint8`, height x width x 3.

        Resizing is antialiased. Random crops and flips are the same on any ranks and workers.

        Args:
            column: A column of paths, URLs or bytes. A cell that is a list of those gives a list.
            into: The name of a new column for the result. With None, the result replaces `column`.
            size: The size to resize to: one side of a square, `(height, width)`, or the name of a
                column of those. With None, each image keeps its size.
            crop: "center" or "random" chooses the part that is resized. With None it is the whole.
            flip: Mirror half of the images, at random.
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
        """Decode audio files to `float32` samples.

        Args:
            column: A column of paths, URLs or bytes. A cell that is a list of those gives a list.
            into: The name of a new column for the result. With None, the result replaces `column`.
            sample_rate: The rate to resample to. With None, each clip keeps its own rate, which is
                given in the column `<into>_sample_rate`.
            mono: Average the channels. With False, a clip is channels x samples.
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
        """Decode a clip from each video: `uint8`, frames x height x width x 3.

        The frames' times go into the column `<into>_times`. All frames of a clip get the same
        crop and flip.

        Args:
            column: A column of paths, URLs or bytes. A cell that is a list of those gives a list.
            into: The name of a new column for the result. With None, the result replaces `column`.
            frames: The number of frames in a clip. With neither this nor `fps`, a clip has every
                frame.
            fps: The number of frames to take from each second.
            offset: The start of the segment to take frames from: seconds, or the name of a column.
                It is found by seeking.
            duration: The length of that segment: seconds, or the name of a column.
            clip: Where in the segment the frames lie: "start", "center", "random", or "spread" over
                all of it.
            size: The size to resize to: one side of a square, or `(height, width)`.
            crop: "center" or "random" chooses the part that is resized. With None it is the whole.
            flip: Mirror half of the clips, at random.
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
        """Decode `.npy` and `.npz` files to arrays.

        Args:
            column: A column of paths, URLs or bytes. A cell that is a list of those gives a list.
            into: The name of a new column for the result. With None, the result replaces `column`.
            arrays: For `.npz` files: the name of the array to take, or several names, which become
                columns. With None, each file gives a dict.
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
        """Decode files with a decoder of your own.

        Args:
            column: A column of paths, URLs or bytes. A cell that is a list of those gives a list.
            into: The name of a new column for the result. With None, the result replaces `column`.
            decoder: A `feedline.ext.Decoder`, or the name under which one is registered.
        """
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
        """Run a torchvision v2 or albumentations transform on decoded columns.

        All columns go into one call, so masks and boxes stay aligned with their image. The random
        numbers depend on the row, the seed and the epoch, and are the same on any ranks and
        workers. Images come out as the library makes them: channels first from torchvision, and
        channels last from albumentations.

        Args:
            transform: The transform.
            columns: The name of a column of images, or several names, or a dict from each column to
                its kind: "image", "video", "mask", "masks", "boxes", "labels", "keypoints" or
                "metadata".
            into: New columns for the results. More names than columns make several views of each
                row.
            channels_first: Whether the images that go in have their channels first. With None,
                it follows the step that decoded them, or else their shape.
            on_error: "raise" stops the run at an exception in the transform, and "skip" leaves the
                row out. "mask" puts a copy of a good row in its place, and sets the batch's column
                `valid` to False there.
            max_errors: The most bad rows to let pass before the run stops. None is no limit.
        """
        step = Augment(self._op, transform, columns, into, channels_first, on_error, max_errors)
        return self._apply(step)

    def rows(
        self, seed: int = 0, *, executor: ExecutorChoice = "threads", workers: int | None = None
    ) -> Iterator[Row]:
        """Iterate over the rows of the first epoch, without a Loader.

        Rows are dicts of plain Python values. Decoded media stay arrays.

        Args:
            seed: The seed of all shuffles, mixes and random numbers, as for a Loader.
            executor: Where the steps run: "threads", "processes", "ray" or a
                `concurrent.futures.Executor`. It never changes the rows.
            workers: How many tasks run at once. None is this rank's share of the CPUs, up to 16.
                With 0, all work is done in the calling thread.
        """
        return scan.rows(self._op, check_int("seed", seed, least=0), RunOptions(executor, workers))

    def head(self, n: int = 5, *, seed: int = 0) -> list[Row]:
        """Return the first rows, as a list of dicts that prints as a table.

        The table shows up to 50 rows and 40 columns. In a notebook it has up to 100 thumbnails.
        Their files are fetched only when it is shown, and no new request starts after 10 seconds.

        Args:
            n: The number of rows.
            seed: The seed of all shuffles, mixes and random numbers, as for a Loader.

        Example:
            >>> import feedline as fl
            >>> fl.source({"x": [1, 2, 3]}).repeat().head(2) == [{"x": 1}, {"x": 2}]
            True
        """
        return head(self._op, check_int("head: n", n, least=0), check_int("seed", seed, least=0))

    @property
    def schema(self) -> pa.Schema:
        """The columns after all steps, as a `pyarrow.Schema`.

        If only the rows can tell, as after a `map`, 16 rows are run once. The schema's metadata
        holds JSON. `sampled` lists the columns whose type later rows need not have. `unknown` lists
        the columns that have no Arrow type, and show as null. `all_columns` is false if rows may
        have further columns.
        """
        return schema_of(self._op)

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes in the order of their labels, or None if no source has any.

        They come from the folders of media files, COCO's categories or a Hugging Face `ClassLabel`.
        Of several label columns, `label` or `labels` is used; `select` chooses another.

        It raises an `ArgumentError` if sources or files disagree, or if a step has dropped or
        rewritten the labels. It warns if a function may have changed them, and if a source of a mix
        has labels without names.
        """
        return classes_of(self._op)

    def count(
        self, seed: int = 0, *, executor: ExecutorChoice = "threads", workers: int | None = None
    ) -> int:
        """Count the rows of the first epoch.

        It uses stored counts if it can, and else runs the epoch.

        Args:
            seed: The seed of all shuffles, mixes and random numbers, as for a Loader.
            executor: Where the steps run: "threads", "processes", "ray" or a
                `concurrent.futures.Executor`. It never changes the rows.
            workers: How many tasks run at once. None is this rank's share of the CPUs, up to 16.
                With 0, all work is done in the calling thread.
        """
        return scan.count(self._op, check_int("seed", seed, least=0), RunOptions(executor, workers))

    def fit(
        self,
        *encoders: Scale | Categories | Encoder,
        seed: int = 0,
        executor: ExecutorChoice = "threads",
        workers: int | None = None,
    ) -> Encoder:
        """Fit encoders on the data, and return one encoder that applies them in turn.

        Give the result to `map_batches`. `Scale` and `Categories` are learned in one pass, each
        from the output of the encoders before it. Without those two, no row is read.

        Args:
            *encoders: `Scale`, `Categories`, `Log1p`, `Hash`, `Stack`, or encoders that were fitted
                before.
            seed: The seed of all shuffles, mixes and random numbers, as for a Loader.
            executor: Where the steps run: "threads", "processes", "ray" or a
                `concurrent.futures.Executor`. It never changes the rows.
            workers: How many tasks run at once. None is this rank's share of the CPUs, up to 16.
                With 0, all work is done in the calling thread.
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
        """Save the rows of the first epoch now, and return a pipeline that reads them.

        If the folder has these rows already, nothing runs. The result has the same rows in the same
        order, and knows its length. A change in a source, a step, a function or a value that a
        function uses makes a new cache beside the old one. All ranks may call this at once.

        Args:
            folder: The folder that holds the cache.
            seed: The seed of all shuffles, mixes and random numbers, as for a Loader.
            key: A name for this version of your code. With a key, functions are not compared:
                change the key when they change.
            part_bytes: The size of each file, before compression. A rerun after a kill skips
                finished files.
            executor: Where the steps run: "threads", "processes", "ray" or a
                `concurrent.futures.Executor`. It never changes the rows.
            workers: How many tasks run at once. None is this rank's share of the CPUs, up to 16.
                With 0, all work is done in the calling thread.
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
        """Write the rows of the first epoch, in order, as Parquet files.

        Each file is either complete or absent, and `_SUCCESS` is written last.

        Args:
            folder: The folder to write to.
            types: For some columns, the type to store them in.
            compression: Parquet's compression codec.
            overwrite: Replace the output of another pipeline. Without it, that is an error.
            seed: The seed of all shuffles, mixes and random numbers, as for a Loader.
            key: A name for this version of your code. With a key, functions are not compared:
                change the key when they change.
            part_bytes: The size of each file, before compression. A rerun after a kill skips
                finished files.
            executor: Where the steps run: "threads", "processes", "ray" or a
                `concurrent.futures.Executor`. It never changes the rows.
            workers: How many tasks run at once. None is this rank's share of the CPUs, up to 16.
                With 0, all work is done in the calling thread.

        Returns:
            The paths of the files.
        """
        job = WriteJob(
            "write_parquet", self._op, seed, key, part_bytes, RunOptions(executor, workers)
        )
        return write_parquet(job, folder, types, compression, overwrite)

    def to_ray(self, seed: int = 0) -> Any:
        """Return the first epoch as a lazy Ray Dataset, in order.

        A pipeline that knows its length is read by many tasks, and any other by one.

        Args:
            seed: The seed of all shuffles, mixes and random numbers, as for a Loader.
        """
        from feedline.integrations.ray import to_ray

        return to_ray(self, seed)

    def explain(self) -> str:
        """Describe the steps, without running them.

        The text says which steps every rank must run for all rows, how well shuffles mix, and which
        back end and EOS the tokenizer uses.
        """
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
