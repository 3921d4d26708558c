"""Each sample's time and step size. These few numbers live on the host, in float64."""

import math
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odel2o.solver.step import Interval, Step
from odel2o.solver.system import System

EPSILON = float(np.finfo(np.float64).eps)
SMALL_MATRIX = 8192
SAFETY, LEAST_FACTOR, GREATEST_FACTOR = 0.9, 0.2, 10.0
MEMORY_EXPONENT = 0.04  # a little of the last error steadies steps that stability limits


def to_host(tensor: Tensor) -> np.ndarray:
    return tensor.numpy(force=True).astype(np.float64, copy=False)


def _row_sums(matrix: Tensor) -> np.ndarray:
    if matrix.numel() <= SMALL_MATRIX and matrix.is_cpu:  # NumPy is quicker to call
        return np.add.reduce(matrix.numpy(force=True), axis=1)
    return to_host(matrix.detach().sum(dim=1))


class Control(ABC):
    def __init__(self, t0: np.ndarray, t1: np.ndarray) -> None:
        self.t0, self.t1, self.t = t0, t1, t0
        self.sign = np.copysign(1.0, t1 - t0)

    def arrived(self, interval: Interval, accepted: np.ndarray) -> np.ndarray | None:
        """The samples that this step took to t1; None is a quick way to say that there are none."""
        return accepted & (interval.end == self.t1)

    @abstractmethod
    def begin(self, y: Tensor, slope: Tensor | None, active: np.ndarray) -> None:
        """Choose the first step."""

    @abstractmethod
    def propose(self, index: int, active: np.ndarray) -> Interval: ...

    @abstractmethod
    def measure(self, step: Step) -> np.ndarray:
        """Each sample's error relative to its tolerance; not finite if its step is not."""

    @abstractmethod
    def judge(self, interval: Interval, errors: np.ndarray) -> np.ndarray:
        """Advance the samples whose step stands, and return which those are."""

    @abstractmethod
    def retreat(self, interval: Interval, samples: np.ndarray) -> None:
        """Prepare to retry samples whose step was not finite."""

    @abstractmethod
    def stuck(self, samples: np.ndarray) -> np.ndarray:
        """Which of the samples cannot take a smaller step."""


class FixedSteps(Control):
    """Steps of one length, or between the times of a grid. The last one ends at t1."""

    def __init__(self, t0: np.ndarray, t1: np.ndarray, step: float | np.ndarray) -> None:
        super().__init__(t0, t1)
        self.step = step
        # Where all samples have one span, their times are one number.
        self.in_step = len(t0) == 1 or not (
            np.count_nonzero(t0 != t0[0]) or np.count_nonzero(t1 != t1[0])
        )
        self.span: Any = (
            (t0.item(0), t1.item(0), self.sign.item(0)) if self.in_step else (t0, t1, self.sign)
        )
        self.counts: Any
        if isinstance(step, np.ndarray):
            self.counts = len(step) - 1
        else:  # rounding must not add a sliver of a step
            self.counts = np.ceil(abs(self.span[1] - self.span[0]) / step * (1 - 1e-12) - 1e-9)
        self.fewest, self.most = (
            (float(self.counts),) * 2
            if self.in_step
            else (np.min(self.counts), np.max(self.counts))
        )

    def begin(self, y: Tensor, slope: Tensor | None, active: np.ndarray) -> None:
        return None

    def _node(self, index: int) -> Any:
        t0, t1, sign = self.span
        if index == 0:
            return t0
        if index >= self.most:
            return t1
        time = (
            self.step[index] if isinstance(self.step, np.ndarray) else t0 + sign * index * self.step
        )
        return time if index < self.fewest else np.where(index >= self.counts, t1, time)

    def propose(self, index: int, active: np.ndarray) -> Interval:
        node = self._node(index + 1)
        end, shared = np.where(active, node, self.t), None
        if self.in_step:
            start = self._node(index)
            shared = start, node - start
        return Interval(index, self.t, end, end - self.t, active, shared)

    def arrived(self, interval: Interval, accepted: np.ndarray) -> np.ndarray | None:
        return None if interval.index + 1 < self.fewest else super().arrived(interval, accepted)

    def measure(self, step: Step) -> np.ndarray:
        totals = _row_sums(step.y1)
        return totals if step.carry is None else totals + _row_sums(step.carry)

    def judge(self, interval: Interval, errors: np.ndarray) -> np.ndarray:
        self.t = interval.end
        return interval.active

    def retreat(self, interval: Interval, samples: np.ndarray) -> None:
        return None

    def stuck(self, samples: np.ndarray) -> np.ndarray:
        return samples


class AdaptiveSteps(Control):
    """A proportional-integral controller on each sample's own error.

    The error is a root mean square; for a tuple state, the largest of its parts'.
    """

    def __init__(
        self,
        t0: np.ndarray,
        t1: np.ndarray,
        system: System,
        order: int,
        tolerances: tuple[float | Tensor, float | Tensor],
        first_step: float | None,
        max_step: float,
    ) -> None:
        super().__init__(t0, t1)
        self.system, self.order, self.max_step = system, order, max_step
        rtol, atol = (torch.as_tensor(tol, dtype=system.layout.dtype) for tol in tolerances)
        self.rtol = rtol.to(system.layout.device)
        self.atol = atol.clamp(min=torch.finfo(atol.dtype).tiny).to(system.layout.device)
        self.first_step = first_step
        self.length = np.zeros_like(t0)
        self.memory = np.ones_like(t0)
        self.greatest = np.full_like(t0, GREATEST_FACTOR)
        self.sizes = system.layout.sizes

    def begin(self, y: Tensor, slope: Tensor | None, active: np.ndarray) -> None:
        assert slope is not None
        if self.first_step is not None:
            self.length = np.full_like(self.t, self.first_step)
            return
        # Hairer, Norsett and Wanner's estimate, from one small Euler step.
        system, y, slope = self.system, y.detach(), slope.detach()
        scale = torch.addcmul(self.atol, y.abs(), self.rtol)
        size, speed = self._norm(y / scale), self._norm(slope / scale)
        trial = np.where((size > 1e-5) & (speed > 1e-5), 0.01 * size / speed, 1e-6)
        trial = np.fmin(trial, np.minimum(np.abs(self.t1 - self.t0) / 2, self.max_step))
        h = self.sign * trial * active
        with torch.no_grad():
            moved = system(system.times(self.t + h), y + system.tensor(h[:, None]) * slope)
        change = np.fmax(speed, self._norm((moved - slope) / scale) / trial)
        length = np.fmin(100 * trial, (0.01 / change) ** (1 / self.order))
        self.length = np.fmax(length, np.maximum(1e-12 * np.abs(self.t), 1e-20))

    def propose(self, index: int, active: np.ndarray) -> Interval:
        length = np.minimum(self.length, self.max_step) * active
        end = np.where(length >= np.abs(self.t1 - self.t), self.t1, self.t + self.sign * length)
        return Interval(index, self.t, end, end - self.t, active)

    def measure(self, step: Step) -> np.ndarray:
        assert step.error is not None
        size = torch.maximum(step.y0.detach().abs(), step.y1.detach().abs())
        # The first factor is not finite where the state has overflowed.
        scale = torch.addcmul(self.atol, size, self.rtol)
        return self._norm(torch.addcdiv(size.sub_(size), step.error, scale))

    def _norm(self, scaled: Tensor) -> np.ndarray:
        if len(self.sizes) == 1:
            return to_host(torch.linalg.vector_norm(scaled, dim=1)) / math.sqrt(self.sizes[0])
        parts = zip(scaled.split(self.sizes, dim=1), self.sizes, strict=True)
        norms = [torch.linalg.vector_norm(part, dim=1) / math.sqrt(n) for part, n in parts if n]
        return to_host(torch.stack(norms).amax(dim=0))

    def judge(self, interval: Interval, errors: np.ndarray) -> np.ndarray:
        accepted = (errors <= 1) & interval.active
        if np.count_nonzero(accepted) == np.count_nonzero(interval.active):
            accepted = interval.active  # the loop's sign that nothing was rejected
        factor = SAFETY * self.memory * errors ** (0.75 * MEMORY_EXPONENT - 1 / self.order)
        self.length = np.abs(interval.h) * np.fmax(np.minimum(factor, self.greatest), LEAST_FACTOR)
        self.greatest = np.where(accepted, GREATEST_FACTOR, 1.0)
        self.memory = np.fmin(np.fmax(errors, 1e-4), 1.0) ** MEMORY_EXPONENT
        self.t = np.where(accepted, interval.end, self.t)
        return accepted

    def retreat(self, interval: Interval, samples: np.ndarray) -> None:
        self.length = np.where(samples, LEAST_FACTOR * np.abs(interval.h), self.length)
        self.greatest = np.where(samples, 1.0, self.greatest)

    def stuck(self, samples: np.ndarray) -> np.ndarray:
        return samples & (self.length <= 4 * EPSILON * np.abs(self.t) + 1e-50)
