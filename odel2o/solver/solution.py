"""What a solve returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from torch import Tensor

from odel2o.errors import InputError


class Status(IntEnum):
    END = 0  # reached t1
    EVENT = 1  # stopped by a terminal event
    NOT_FINITE = 2
    BLOW_UP = 3
    STEP_UNDERFLOW = 4
    MAX_STEPS = 5


@dataclass(frozen=True)
class Stats:
    accepted: Tensor  # (B,) steps
    rejected: Tensor  # (B,) steps
    evaluations: int  # calls of the field in the forward pass, each on the whole batch


@dataclass(frozen=True, eq=False)
class Solution:
    """States have the structure of y0. Times and states carry gradients."""

    t: Tensor  # (B,) where each sample ended
    y: Any
    status: Tensor  # (B,) values of Status
    event_times: Tensor  # (B, events) first crossings; NaN where there was none
    crossings: list[Tensor]  # for each event, (B, most crossings) times, padded with NaN
    event_states: list[Any]  # for each event, (B, ...) states at the first crossing
    ys: Any  # (B, len(save_at), ...); NaN after a sample's end
    stats: Stats
    failures: dict[int, str]  # what happened to each failed sample
    interpolant: Callable[[Any], Any] | None = field(default=None, repr=False)

    @property
    def ok(self) -> Tensor:
        return self.status <= Status.EVENT

    def at(self, times: Any) -> Any:
        """States (B, S, ...) at times (S,) or (B, S), or (B, ...) at one time."""
        if self.interpolant is None:
            raise InputError("this solution kept no interpolant: solve with dense=True")
        return self.interpolant(times)
