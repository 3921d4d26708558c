"""Sharing one training among processes. Outside `sharded`, everything here runs locally.

Every process runs the same program on the same random numbers, and computes only its own rows of
each batch. Tensors travel through the host, so one backend serves every device.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from odel2o.errors import InputError

GRADIENT_BITS = 16
_group: ContextVar[Any] = ContextVar("group", default=None)


@contextmanager
def sharded() -> Iterator[None]:
    """Share the trainings in this block among the processes that torchrun started.

    All must make the same calls. Each gets the trained model, and the first writes the run folder.
    """
    with ExitStack() as leaving:
        if not dist.is_initialized() and "WORLD_SIZE" in os.environ:
            dist.init_process_group("gloo")
            leaving.callback(dist.destroy_process_group)
            _take_own_hardware(leaving)
        if dist.is_initialized() and dist.get_world_size() > 1:
            leaving.callback(_group.reset, _group.set(dist.new_group(backend="gloo")))
            leaving.callback(dist.destroy_process_group, _group.get())
        yield


def _take_own_hardware(leaving: ExitStack) -> None:
    import numba

    from odel2o.compiled import start_threads

    start_threads()
    # torchrun limits PyTorch's threads, but Numba would take every core in every process.
    threads, kernel_threads = torch.get_num_threads(), numba.get_num_threads()
    leaving.callback(numba.set_num_threads, kernel_threads)
    numba.set_num_threads(min(threads, kernel_threads))
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def count() -> int:
    return 1 if _group.get() is None else _group.get().size()


def is_first() -> bool:
    return _group.get() is None or _group.get().rank() == 0


def own_rows(rows: int) -> range:
    """This process's share, which is empty if the rows run out."""
    rank = 0 if _group.get() is None else _group.get().rank()
    return range(rows * rank // count(), rows * (rank + 1) // count())


def total(tensor: Tensor) -> Tensor:
    """The sum over the processes, with no gradient."""
    if count() == 1:
        return tensor.detach()
    host = tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format)
    try:
        dist.all_reduce(host, group=_group.get())
    except RuntimeError as error:
        raise ConnectionError("another process of this training has stopped") from error
    return host.to(tensor.device)


def by_rows(rows: int, function: Callable[[slice], Tensor]) -> Tensor:
    """`function(slice(0, rows))`, with each process computing only its own rows.

    Differentiate what follows from the result with `gradients`.
    """
    if count() == 1:
        return function(slice(0, rows))
    own = own_rows(rows)
    # A process with no rows still needs the shape of one.
    part = function(slice(own.start, max(own.stop, own.start + 1)))[: len(own)]
    whole = part.new_zeros(rows, *part.shape[1:])
    whole[own.start : own.stop] = part.detach()
    whole = total(whole)
    if part.requires_grad:
        processes = count()  # a device's backward pass runs in a thread that sees no group
        # `gradients` takes the mean, which is right for the terms that every process repeats.
        part.register_hook(lambda gradient: processes * gradient)
        whole = whole.slice_scatter(part, 0, own.start, own.stop)
    return whole


def gradients(loss: Tensor, parameters: Sequence[Tensor], **options: Any) -> list[Tensor]:
    """The gradients of a loss that every process holds; zeros where it depends on nothing."""
    if loss.requires_grad:
        found = torch.autograd.grad(loss, parameters, materialize_grads=True, **options)
    else:
        found = tuple(map(torch.zeros_like, parameters))
    if count() > 1:
        mean = total(torch.cat([gradient.flatten() for gradient in found])) / count()
        parts = mean.split([gradient.numel() for gradient in found])
        found = tuple(part.view(g.shape).to(g) for part, g in zip(parts, found, strict=True))
    return [_without_last_bits(g) if g.dtype == torch.float64 else g for g in found]


def _without_last_bits(gradient: Tensor) -> Tensor:
    """They depend on the order of a sum, so on the number of processes; training amplifies them."""
    mantissa, exponent = gradient.frexp()
    return (mantissa * 2**GRADIENT_BITS).round() * (exponent - GRADIENT_BITS).double().exp2()


def from_first(read: Callable[[], bytes]) -> bytes:
    """What `read` gives in the first process. Its refusal is raised in all of them."""
    if count() == 1:
        return read()
    message, refused = b"", False
    if is_first():
        try:
            message = read()
        except InputError as error:
            message, refused = str(error).encode(), True
    length, refused = total(torch.tensor([len(message), refused])).tolist()
    if length:
        padded = torch.frombuffer(bytearray(message.ljust(length, b"\0")), dtype=torch.uint8)
        message = total(padded).numpy().tobytes()
    if refused:
        raise InputError(message.decode())
    return message
