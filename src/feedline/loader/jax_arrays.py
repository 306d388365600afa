"""Batches as JAX arrays. With a sharding they are global ones, and it gives the data rank."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from feedline.errors import ArgumentError, DataError, require
from feedline.loader.padding import has_fixed_shape
from feedline.sources.objects.values import is_a
from feedline.text.labels import LOSS_MASKS

_LENGTHS = ("attention_mask", "_length")
"""The columns that padding adds have names that end in one of these."""


class JaxArrays:
    """Converts each batch on the user's thread, and checks that ranks agree on its shapes."""

    def __init__(self, sharding: Any, fixed: Collection[str]) -> None:
        """`fixed` are the columns that are padded to one shape in every batch."""
        self._sharding, self._fixed = sharding, fixed
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._ranks, self._shards = (_jax().process_index(), _jax().process_count()), 1
        if sharding is not None:
            self._ranks, self._shards = _data_ranks(self._with_axes(1))

    def __getstate__(self) -> dict[str, Any]:
        if self._sharding is not None:
            raise TypeError(
                "A Loader with sharding cannot be pickled, since the sharding names the devices of "
                "this job. Save its state_dict(), or make a Loader in each process."
            )
        return vars(self)

    @classmethod
    def checked(
        cls,
        sharding: Any,
        format: str,
        short: bool,
        varlen: bool,
        pad: object,
        for_torch: Mapping[str, Any],
    ) -> "JaxArrays":
        """`short` says that the last step may have fewer rows."""
        unfit = [name for name, value in for_torch.items() if value is not None]
        if unfit or format not in ("jax", "numpy"):
            named = unfit[0] if unfit else f"format={format!r}"
            raise ArgumentError(f"{named} does not go with batches of JAX arrays. Leave it out.")
        if not isinstance(sharding, _jax().sharding.NamedSharding | None):
            raise ArgumentError(f"sharding must be a jax NamedSharding, but it is {sharding!r}.")
        if sharding is not None and varlen:
            raise ArgumentError(
                "sharding divides rows, but varlen makes one row of a batch. Leave it out: "
                "jnp.cumsum(position_ids == 0, axis=-1) gives the segment ids."
            )
        if sharding is not None and short:
            raise ArgumentError('sharding cannot divide a short step. Pass last="drop" or "pad".')
        pads = pad if isinstance(pad, Mapping) else {}
        fixed = {name for name, each in pads.items() if has_fixed_shape(each)}
        return cls(sharding, fixed.union(LOSS_MASKS) if "input_ids" in fixed else fixed)

    def ranks_given(self, rank: int | None, world_size: int | None) -> tuple[Any, Any]:
        """The Loader's `rank` and `world_size`, given the user's."""
        if (rank, world_size) == (None, None):
            return self._ranks if self._sharding is not None or self._ranks[1] > 1 else (None, None)
        if self._sharding is not None and (rank or 0, world_size) != self._ranks:
            raise ArgumentError(
                f"rank is {rank} and world_size is {world_size}, but sharding makes them "
                f"{self._ranks[0]} and {self._ranks[1]}. Leave them out."
            )
        return rank, world_size

    def check_batch_size(self, batch_size: int | None) -> None:
        if self._sharding is not None and (batch_size is None or batch_size % self._shards):
            raise ArgumentError(
                f"batch_size is {batch_size}, but sharding divides this process's rows into "
                f"{self._shards} equal parts. Give a multiple of that."
            )

    def __call__(self, batch: Any, rows: int | None) -> Any:
        """`collate` may return arrays in any pytree. Strings stay as they are."""
        tree = _jax().tree_util
        if self._sharding is not None and self._ranks[1] > 1 and isinstance(batch, dict):
            _check_not_padded(batch, self._fixed)

        def convert(path: Any, leaf: Any) -> Any:
            if is_a(leaf, "torch", "Tensor") and str(leaf.dtype) == "torch.bfloat16":
                leaf = leaf.float().numpy(force=True).astype(_jax().numpy.bfloat16)
            elif not isinstance(leaf, np.ndarray) or leaf.dtype.kind not in "biufc":
                return leaf
            name = tree.keystr(path, simple=True, separator=".")
            return self._array(name, _narrowed(name, leaf), rows)

        converted = tree.tree_map_with_path(convert, batch)
        # JAX sorts the keys of a dict.
        return {name: converted[name] for name in batch} if type(batch) is dict else converted

    def _array(self, name: str, values: NDArray[Any], rows: int | None) -> Any:
        jax = _jax()
        if self._sharding is None:
            return jax.device_put(values)
        if values.shape[:1] != (rows,):
            raise DataError(
                f"sharding divides rows, but {name!r} has the shape {values.shape} in a batch of "
                f"{rows} rows."
            )
        first = self._shapes.setdefault(name, values.shape[1:])
        if values.shape[1:] != first and self._ranks[1] > 1:
            raise _uneven(f"{name!r} has rows of the shapes {first} and {values.shape[1:]}")
        shape = (len(values) * self._ranks[1], *values.shape[1:])
        return jax.make_array_from_process_local_data(self._with_axes(values.ndim), values, shape)

    def _with_axes(self, axes: int) -> Any:
        """The sharding, for an array that may have fewer axes than it names."""
        spec = _jax().sharding.PartitionSpec(*tuple(self._sharding.spec)[:axes])
        return self._sharding.update(spec=spec)


def _jax() -> Any:
    return require("jax", extra="jax", purpose='format="jax"')


def _data_ranks(sharding: Any) -> tuple[tuple[int, int], int]:
    """The rank and the world size, and the shards of rows that a rank has.

    Processes that hold the same rows, as those of one tensor-parallel group do, are one rank.
    """
    held: dict[int, set[int]] = defaultdict(set)
    for device, (rows,) in sharding.devices_indices_map((sharding.num_devices,)).items():
        held[device.process_index].add(rows.start or 0)
    ranks = sorted({tuple(sorted(starts)) for starts in held.values()})
    if len(set(map(len, ranks))) > 1 or sum(map(len, ranks)) != len(set().union(*ranks)):
        raise ArgumentError(
            "sharding must give any two processes the same rows, or equally many other rows. "
            "Lay the mesh out so that a process's devices are adjacent along the batch's axes."
        )
    if (own := held.get(_jax().process_index())) is None:
        raise ArgumentError("sharding has no device of this process.")
    return (ranks.index(tuple(sorted(own))), len(ranks)), len(own)


def _narrowed(name: str, values: NDArray[Any]) -> NDArray[Any]:
    """Unless `jax_enable_x64` is set, JAX takes 32 bits of an integer without a word."""
    narrow: NDArray[Any] = values.astype(_jax().dtypes.canonicalize_dtype(values.dtype), copy=False)
    if narrow is not values and values.dtype.kind in "iu" and not np.array_equal(narrow, values):
        raise DataError(
            f"Column {name!r} holds {values[narrow != values][0]}, which JAX's {narrow.dtype} "
            "cannot. Set jax_enable_x64, or leave the column out with select."
        )
    return narrow


def _check_not_padded(batch: dict[str, Any], fixed: Collection[str]) -> None:
    """Each rank pads to its own longest row, and a global array needs one shape."""
    for name, values in batch.items():
        if isinstance(values, np.ndarray) and name.endswith(_LENGTHS):
            if name.endswith("_length"):
                padded = name.removesuffix("_length")
                uneven = padded in batch and np.ptp(values, axis=0).any()
            else:
                padded = name.removesuffix("attention_mask").removesuffix("_") or "input_ids"
                uneven = not values[..., -1].all()
            # The only column of ids has the plain mask, whatever its name.
            is_fixed = padded in fixed if padded in batch else bool(fixed)
            if uneven and not is_fixed:
                raise _uneven(f"{name!r} shows rows of several lengths")


def _uneven(problem: str) -> DataError:
    return DataError(
        f"With sharding, all ranks need batches of one shape, but {problem}. Use pack, or "
        "pad to a fixed length with fl.Pad(length=...)."
    )
