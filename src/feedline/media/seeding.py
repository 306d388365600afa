"""Makes code that draws from torch's global generator repeatable, on any number of threads.

Seeding that generator would not do: the trainer and all other threads draw from it too. But a
`TorchFunctionMode` belongs to its thread, and can hand each random function another generator.
"""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache
from typing import Any

from feedline.errors import warn
from feedline.runtime import task

_FUNCTIONS = (
    "bernoulli binomial multinomial normal poisson rand rand_like randint randint_like randn "
    "randn_like randperm _sample_dirichlet _standard_gamma"
)
"""The random functions in `torch`. `torch.distributions` is built on these and on the methods."""
_METHODS = (
    "bernoulli bernoulli_ cauchy_ exponential_ geometric_ log_normal_ multinomial normal_ random_ "
    "uniform_"
)
_INITIALIZERS = "kaiming_uniform_ normal_ uniform_"
"""The functions of `torch.nn.init` that a mode sees whole, and not as the methods that they
call."""
_WITHOUT_GENERATOR = (
    "alpha_dropout dropout1d dropout2d dropout3d feature_alpha_dropout gumbel_softmax rrelu"
)
"""The random functions in `torch.nn.functional` that take no generator."""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Within it, torch's random functions on this thread draw from a generator of their own.

    They give what they would after `torch.manual_seed(seed)`. Torch also computes on this thread
    alone, since the last bits of a sum depend on how many threads share it, and since the workers
    already fill the cores. Other threads notice neither. If the program has not imported torch,
    this does not import it.

    >>> import torch
    >>> with seeded(7):
    ...     first = torch.rand(3)
    >>> with seeded(7):
    ...     torch.equal(torch.rand(3), first)
    True
    """
    task.seed_global_generators(seed)
    if "torch" not in sys.modules:
        yield
        return
    # A worker process has no trainer to protect, and is spared a call to Python in each operation.
    with _on_one_thread(), nullcontext() if task.owns_generators else _mode_class()(seed):
        yield


@cache
def _mode_class() -> Callable[[int], Any]:
    import torch
    from torch.nn import functional

    def members(owner: Any, names: str) -> set[Any]:
        return {getattr(owner, name) for name in names.split()}

    seedable = members(torch, _FUNCTIONS) | members(torch.Tensor, _METHODS)
    seedable |= members(torch.nn.init, _INITIALIZERS)
    random = seedable | members(functional, _WITHOUT_GENERATOR) | {functional.dropout}

    class OwnGenerator(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __init__(self, seed: int) -> None:
            self._seed = seed
            self._generators: dict[Any, Any] = {}

        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function not in random:
                return function(*args, **kwargs) if kwargs else function(*args)
            kwargs = kwargs or {}
            if function is functional.dropout:
                return self._dropout(*args, **kwargs)
            if function in seedable:
                if not any(isinstance(each, torch.Generator) for each in (*args, *kwargs.values())):
                    kwargs = {**kwargs, "generator": self._generator(*args, **kwargs)}
            elif kwargs.get("training", True):
                warn(
                    f"torch's {function.__name__} takes no generator, so on threads it draws from "
                    'the trainer\'s, and does not repeat. Pass executor="processes".'
                )
            return function(*args, **kwargs)

        def _generator(self, *args: Any, device: Any = None, **kwargs: Any) -> Any:
            """Get the generator for the device on which a call with these arguments runs."""
            if device is None:
                tensors = (each for each in (*args, *kwargs.values()) if torch.is_tensor(each))
                device = next((tensor.device for tensor in tensors), "cpu")
            if (device := torch.device(device)) not in self._generators:
                self._generators[device] = torch.Generator(device).manual_seed(self._seed)
            return self._generators[device]

        def _dropout(self, values: Any, p: float, training: bool, inplace: bool) -> Any:
            if not (training and 0 < p < 1):
                return functional.dropout(values, p, training, inplace)
            kept = torch.empty_like(values).bernoulli_(1 - p, generator=self._generator(values))
            kept /= 1 - p
            return values.mul_(kept) if inplace else values * kept

    return OwnGenerator


@contextmanager
def _on_one_thread() -> Iterator[None]:
    """Limit torch on this thread only. `torch.set_num_threads` would affect later threads too."""
    import torch

    before = torch.get_num_threads()  # A thread's first call sets its count, so it must come first.
    with ExitStack() as restore:
        openmp, mkl = _thread_count_setters()
        if openmp:
            openmp(1)
            restore.callback(openmp, before)
        if mkl:
            restore.callback(mkl, mkl(1))
        yield


@cache
def _thread_count_setters() -> tuple[Any, Any]:
    """Find OpenMP's and MKL's setters for the calling thread, where torch was built with them.

    MKL is linked into torch, which hides it from threadpoolctl.
    """
    import torch

    linked = ctypes.PyDLL(torch._C.__file__)
    names = ("omp_set_num_threads", "MKL_Set_Num_Threads_Local")
    openmp, mkl = (getattr(linked, name, None) for name in names)
    return openmp, mkl
