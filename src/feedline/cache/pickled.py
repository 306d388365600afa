"""Python objects as bytes, and back.

This is pickle, held to a list of plain data types. So reading a cache runs no code that came with
it, and does not need the classes of the program that wrote it.
"""

import importlib
import io
import pickle
import zoneinfo
from typing import Any

from feedline.sources.python import is_a

_PROTOCOL = 5
_ALLOWED = {
    "builtins": {"complex", "range", "slice"},
    "collections": {"Counter", "OrderedDict", "deque"},
    "datetime": {"date", "datetime", "time", "timedelta", "timezone"},
    "decimal": {"Decimal"},
    "fractions": {"Fraction"},
    "numpy": {"dtype", "ndarray"},
    "numpy._core.multiarray": {"_reconstruct", "scalar"},
    "numpy._core.numeric": {"_frombuffer"},
    "pandas._libs.tslibs.timedeltas": {"_timedelta_unpickle"},
    "pandas._libs.tslibs.timestamps": {"_unpickle_timestamp"},
    "pathlib": {"Path", "PosixPath", "PurePosixPath", "PureWindowsPath", "WindowsPath"},
    "uuid": {"UUID"},
    "zoneinfo": {"ZoneInfo"},
    __name__: {"_image", "_tensor"},
}
_FORMAT_1_MODULE = "feedline.saving.pickled"


class UnsupportedError(Exception):
    """Its text is the name of the type."""


def to_bytes(value: Any) -> bytes:
    sink = io.BytesIO()
    try:
        _Pickler(sink, _PROTOCOL).dump(value)
    except (TypeError, AttributeError, pickle.PicklingError) as error:
        raise UnsupportedError(type(value).__name__) from error
    return sink.getvalue()


def from_bytes(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def _is_allowed(module: str, name: str) -> bool:
    return name in _ALLOWED.get(module.removesuffix("._local"), ())


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, zoneinfo.ZoneInfo):
            return zoneinfo.ZoneInfo, (value.key,)
        if is_a(value, "torch", "Tensor"):
            torch = importlib.import_module("torch")
            flat = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
            return _tensor, (flat, str(value.dtype).removeprefix("torch."), tuple(value.shape))
        if is_a(value, "PIL", "Image"):
            palette = value.getpalette(None)
            palette = palette and (palette, value.palette.mode)
            return _image, (value.mode, value.size, value.tobytes(), palette)
        named = callable(value) and hasattr(value, "__qualname__")
        if named and not _is_allowed(str(value.__module__), value.__qualname__):
            raise UnsupportedError(f"{value.__module__}.{value.__qualname__}")
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        module = __name__ if module == _FORMAT_1_MODULE else module
        if not _is_allowed(module, name):
            raise pickle.UnpicklingError(f"it names {module}.{name}, which no cache holds")
        return super().find_class(module, name)


# Caches name these two functions, so they cannot move or be renamed within a format.


def _tensor(flat: Any, dtype: str, shape: tuple[int, ...]) -> Any:
    torch = importlib.import_module("torch")
    if not flat.size:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.from_numpy(flat).view(getattr(torch, dtype)).reshape(shape)


def _image(mode: str, size: tuple[int, int], pixels: bytes, palette: Any) -> Any:
    image = importlib.import_module("PIL.Image").frombytes(mode, size, pixels)
    if palette:
        image.putpalette(*palette)
    return image
