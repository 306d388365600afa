"""The builder for NVIDIA GPUs. It is a plug-in like any other."""

from collections.abc import Iterable
from typing import Any

import xgboost

from feedline.data.column import on_device
from feedline.errors import ArgumentError
from feedline.trees.matrices.builders import Batch, BatchIter, Builder, Reiterable, Settings


class CudaBuilder(Builder):
    device = "cuda"

    def check(self, device: str) -> None:
        """XGBoost itself would only warn, and train on the CPU."""
        ordinal = device.partition(":")[2] or "0"
        if problem := _problem(ordinal):
            raise ArgumentError(f'device is {device!r}, but {problem}, or pass device="cpu".')
        if ":" in device:
            _cupy().cuda.Device(int(ordinal)).use()

    def claims(self, column: object) -> bool:
        return on_device(column)

    def array(self, column: Any) -> Any:
        return _cupy().asarray(column)

    def empty(self, shape: tuple[int, int]) -> Any:
        return _cupy().empty(shape, "float32")

    def host(self, array: Any) -> Any:
        return _cupy().asnumpy(array)

    def build(self, batches: Iterable[Batch], settings: Settings) -> xgboost.DMatrix:
        external = settings.cache_prefix is not None
        if not settings.sparse:
            uploads = Reiterable(lambda: map(self._uploaded, batches))
            # What needs external memory would not fit on the GPU, and is uploaded in each pass.
            return super().build(uploads if external else list(uploads), settings)

        # XGBoost takes sparse rows only from the host.
        on_host = Reiterable(lambda: map(self._on_host, batches))
        if not external:
            return super().build(on_host, settings)
        # Pages that are binned on the host cannot train on a GPU. These are binned in training.
        passes = BatchIter(on_host, settings)
        return xgboost.DMatrix(passes, nthread=settings.threads, enable_categorical=True)

    def _uploaded(self, batch: Batch) -> Batch:
        return batch._replace(features=self.array(batch.features))

    def _on_host(self, batch: Batch) -> Batch:
        return Batch(*(self.host(array) if on_device(array) else array for array in batch))


def _problem(ordinal: str) -> str | None:
    if not ordinal.isdigit():
        return 'a GPU is named by its number. Write it as "cuda:0"'
    if not xgboost.build_info()["USE_CUDA"]:
        return "this XGBoost was built without CUDA. Install xgboost in place of xgboost-cpu"
    try:
        count = _cupy().cuda.runtime.getDeviceCount()
    except ImportError as error:
        return f"CuPy cannot be imported ({error}). Install the CuPy for your version of CUDA"
    except RuntimeError as error:
        return f"no GPU was found ({error}). Check the driver with nvidia-smi"
    return None if int(ordinal) < count else f"{count} GPUs were found. Name one of them"


def _cupy() -> Any:
    import cupy

    return cupy
