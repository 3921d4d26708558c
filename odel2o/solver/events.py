"""Events: zeros of a function of time and state."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from odel2o.errors import InputError
from odel2o.solver.state import Layout
from odel2o.solver.user_function import UserFunction


@dataclass(frozen=True)
class Event:
    """A sign change of fn(t, y), which returns (B,). A zero at t0 is not a crossing.

    direction: 1 for rising, -1 for falling, 0 for both, as the solve proceeds.
    terminal: stop the sample at its first crossing.
    once: record only the first crossing.
    at_start: fire at t0 if fn is already zero there, or past it in `direction`.
    scan: look inside each step too.
    locate: find the root. Otherwise the event falls on the end of its step, with no gradient.
    near: a quick screen. Given the flat state at a step's end and the mask of the samples that
        took it, it narrows that mask to those that may have crossed. If all events have one,
        steps that pass it cost no call of fn.
    """

    fn: Callable[[Tensor, Any], Tensor]
    direction: int = 0
    terminal: bool = True
    _: KW_ONLY
    once: bool = False
    at_start: bool = False
    scan: bool = True
    locate: bool = True
    near: Callable[[Tensor, np.ndarray], np.ndarray] | None = None

    def __post_init__(self) -> None:
        if self.direction not in (-1, 0, 1):
            raise InputError(f"an event's direction is -1, 0 or 1, got {self.direction!r}")


class EventFunction(UserFunction):
    def __init__(self, event: Event, number: int, layout: Layout) -> None:
        if not isinstance(event, Event):
            raise InputError(f"events[{number}] is not an Event: wrap it as odel2o.Event(fn)")
        super().__init__(event.fn, layout)
        self.number = number
        self.shape = (layout.batch,)

    def __call__(self, t: Tensor, y: Tensor) -> Tensor:
        value = super().__call__(t, y)
        if not isinstance(value, Tensor) or not value.is_floating_point():
            found = getattr(value, "dtype", type(value).__name__)
            raise InputError(f"event {self.number} must return a real tensor, got {found}")
        if value.shape == self.shape:
            return value
        if value.numel() != self.shape[0]:
            raise InputError(
                f"event {self.number} must return one value a sample, {self.shape}, "
                f"got {tuple(value.shape)}"
            )
        return value.reshape(self.shape)
