"""Numba kernels that also work in a read-only container and in a forked worker."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from types import FunctionType
from typing import Any

import numba
import numpy as np
import torch

_forked_with_threads = False


@cache
def start_threads() -> None:
    """Numba and PyTorch share OpenMP, so starting Numba's pool resets PyTorch's thread count."""
    threads = torch.get_num_threads()
    numba.get_num_threads()
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


def threads_usable() -> bool:
    start_threads()
    return not _forked_with_threads


def _after_fork() -> None:
    """GNU OpenMP does not survive a fork: Numba would end the worker, and PyTorch would hang."""
    global _forked_with_threads
    with suppress(ValueError):  # no kernel has started its threads yet
        if numba.threading_layer() == "omp":
            _forked_with_threads = True
            torch.set_num_threads(1)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def kernel(**options: Any) -> Callable[[Any], Any]:
    """`numba.njit`, cached beside the source or else in the user's home, if either is writable.

    A loop that stores has a vector and a scalar version, and the arrays' addresses choose between
    them. So that both round alike, keep "reassoc" to loops that only sum, and "contract" away from
    a b + c d. experiments/same_bits.py checks this.
    """

    def compile_lazily(function: Any) -> Any:
        dispatcher = numba.njit(function, **options)
        with suppress(RuntimeError):
            dispatcher.enable_caching()
        return dispatcher

    return compile_lazily


def threaded_kernel(**options: Any) -> Callable[[Any], Callable[..., Any]]:
    """A parallel `kernel` that Python calls, with a serial twin for forked workers."""

    def compile_both(function: Any) -> Callable[..., Any]:
        twin = FunctionType(function.__code__, function.__globals__)
        twin.__qualname__ = f"{function.__qualname__}_serial"  # Numba's cache goes by name
        serial = kernel(**options)(twin)
        parallel = kernel(parallel=True, **options)(function)
        return lambda *arguments: (parallel if threads_usable() else serial)(*arguments)

    return compile_both


@kernel(fastmath={"contract", "reassoc"}, forceinline=True)
def dot(a: np.ndarray, b: np.ndarray) -> float:
    total = a.dtype.type(0)
    for i in range(len(a)):
        total += a[i] * b[i]
    return total
