"""A pipeline as the data loader of torchtitan 0.4."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from feedline.data.packed import IGNORED
from feedline.distributed.steps import VALID
from feedline.errors import ArgumentError, DataError, require
from feedline.integrations.torch import CheckpointGuard
from feedline.loader.loader import Loader
from feedline.pipeline import Pipeline, op_of

require("torchtitan.components.data", extra="torchtitan", purpose=__name__)

import torch  # noqa: E402
from torchtitan.components.data import DatasetBuildContext, TextCollator, TextSequence  # noqa: E402
from torchtitan.components.data.loader import BaseDataLoader  # noqa: E402


class DataLoader(BaseDataLoader):
    """A data loader for torchtitan, which builds it from a `DataLoader.Config`.

    Checkpoints hold the position, and resume at any data-parallel degree, also with lanes. Saving
    raises `DataError` if the ranks disagree on the stream.

    Args:
        config: The pipeline and its settings. torchtitan passes this and all other arguments.
        dp_world_size: The number of data-parallel ranks.
        dp_rank: This process's data-parallel rank.
        tokenizer: torchtitan's tokenizer, which its collator needs.
        max_context_length: The tokens of a row.
        num_tokens_per_microbatch: The tokens of a microbatch, which must be whole rows.

    Attributes:
        loader: The Loader in use, which has the `stats()`.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(BaseDataLoader.Config):
        """The settings of the data loader, for torchtitan's `dataloader`."""

        pipeline: Pipeline
        """Rows of `max_context_length` tokens with shifted labels, as from `pack(shift=True)`."""
        repeat: bool = True
        """Whether a pipeline that ends starts again. torchtitan's validator sets this itself."""
        strict: bool = True
        """As for `Loader.load_state_dict`, when a checkpoint is loaded."""
        options: Mapping[str, Any] = field(default_factory=dict)
        """Further arguments of the Loader, such as `seed`, `lanes` and `workers`."""

        def to_dict(self) -> dict[str, Any]:
            """For torchtitan's logs, which take JSON."""
            return {each.name: repr(getattr(self, each.name)) for each in fields(self)}

    def __init__(
        self,
        config: Config,
        *,
        dp_world_size: int,
        dp_rank: int,
        tokenizer: Any,
        max_context_length: int,
        num_tokens_per_microbatch: int,
        **_: Any,
    ) -> None:
        properties = op_of(config.pipeline, "DataLoader.Config").properties
        if not properties.schema.shifted:
            raise ArgumentError(
                "torchtitan needs labels that hold the next token, but the pipeline has none. "
                f"End it with pack({max_context_length}, shift=True)."
            )
        if properties.endless and not config.repeat:
            raise ArgumentError("repeat is False, but the pipeline never ends. Limit it with take.")
        rows, rest = divmod(num_tokens_per_microbatch, max_context_length)
        if rest:
            raise ArgumentError(
                f"A microbatch has {num_tokens_per_microbatch} tokens, but it must be whole rows. "
                f"Make it a multiple of max_context_length, which is {max_context_length}."
            )
        self.loader = Loader(
            config.pipeline.repeat()
            if config.repeat and not properties.endless
            else config.pipeline,
            rows,
            rank=dp_rank,
            world_size=dp_world_size,
            last="keep" if config.repeat else "pad",
            format="torch",
            **config.options,
        )
        self.max_num_documents = config.max_num_documents
        self._config, self._length = config, max_context_length
        self._pad_id = properties.schema.tokens.get("input_ids", 0)
        context = DatasetBuildContext(
            tokenizer=tokenizer,
            max_context_length=max_context_length,
            num_tokens_per_microbatch=num_tokens_per_microbatch,
            read_options=None,
            num_mtp_layers=config.num_mtp_layers,
        )
        self._collator = TextCollator.Config().build(context=context)
        initialised = torch.distributed.is_initialized()
        self._guard = CheckpointGuard(torch.distributed.get_world_size() if initialised else 1)
        self._batches = 0

    def __iter__(self) -> Iterator[Any]:
        """Goes on from the last microbatch. Without `repeat` it ends for good, after one pass."""
        self.loader.load_state_dict(self.loader.state_dict())
        while self._config.repeat or not self.loader.epoch:
            for batch in self.loader:
                self._batches += 1
                yield self._collator([self._sequence(batch)])

    def state_dict(self) -> dict[str, Any]:
        # Of a key that all ranks have, the checkpoint keeps one value, and compares none.
        self._guard.check(f"microbatch {self._batches}", self.loader.digest())
        return self.loader.state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.loader.load_state_dict(state_dict, strict=self._config.strict)

    def close(self) -> None:
        self.loader.close()

    def _sequence(self, batch: Mapping[str, Any]) -> Any:
        """The rows end to end."""
        ids, labels = batch["input_ids"], batch["labels"]
        if ids.shape[1] != self._length:
            raise DataError(
                f"The rows have {ids.shape[1]} tokens, but max_context_length is {self._length}. "
                "Pass that length to pack."
            )
        ramp = torch.arange(self._length)
        positions = batch.get("position_ids", ramp.expand_as(ids))
        if VALID in batch:
            invalid = ~batch[VALID][:, None]
            ids, labels = (
                ids.masked_fill(invalid, self._pad_id),
                labels.masked_fill(invalid, IGNORED),
            )
            positions = torch.where(invalid, ramp, positions)
        # Padding is a last document that has only the padding id, and no label.
        last = ramp >= self._length - 1 - positions[:, -1:]
        unused = (ids == self._pad_id) & (labels == IGNORED)
        padding = last & (unused | ~last).all(1, keepdim=True)
        documents = int(((positions == 0) & ~padding).sum())
        if documents > (self.max_num_documents or documents):
            raise DataError(
                f"A microbatch has {documents} documents, but max_num_documents is "
                f"{self.max_num_documents}. Raise it, or filter out the shortest documents."
            )
        return TextSequence(
            input_ids=ids.flatten(),
            labels=labels.flatten(),
            positions=positions.flatten(),
            padding_mask=padding.flatten(),
        )
