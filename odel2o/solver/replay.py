"""PyTorch's global state as a step met it, so that the backward pass can take that step again."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor

Draws = list[Tensor]  # the state of the CPU's default generator, then of the device's


class Replay:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.autocast = torch.is_autocast_enabled(device.type)
        self.autocast_dtype = torch.get_autocast_dtype(device.type)

    def generators(self) -> Draws:
        if self.device.type == "cpu":
            return [torch.get_rng_state()]
        own = torch.get_device_module(self.device).get_rng_state(self.device)
        return [torch.get_rng_state(), own]

    def if_drawn_from(self, before: Draws) -> Draws | None:
        return None if all(map(torch.equal, before, self.generators())) else before

    @contextmanager
    def as_before(self, draws: Draws | None) -> Iterator[None]:
        present = draws and self.generators()
        self._set(draws)
        try:
            with self._autocast():
                yield
        finally:
            self._set(present)

    def _autocast(self) -> AbstractContextManager[object]:
        kind = self.device.type
        if not (self.autocast or torch.is_autocast_enabled(kind)):
            return nullcontext()
        return torch.autocast(kind, self.autocast_dtype, self.autocast, cache_enabled=False)

    def _set(self, draws: Draws | None) -> None:
        if draws:
            torch.set_rng_state(draws[0])
            for own in draws[1:]:
                torch.get_device_module(self.device).set_rng_state(own, self.device)
