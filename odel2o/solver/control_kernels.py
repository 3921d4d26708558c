"""The controller's arithmetic on a few numbers a sample, where array calls would cost far more."""

from typing import Any

import numpy as np

from odel2o.compiled import kernel

SAFETY, LEAST_FACTOR, GREATEST_FACTOR = 0.9, 0.2, 10.0
MEMORY_EXPONENT = 0.04  # a little of the last error steadies steps that stability limits
LENGTH, MEMORY, GREATEST = range(3)  # rows of the controller's state
Array = np.ndarray
KERNEL: Any = {"error_model": "numpy"}


@kernel(fastmath={"reassoc"}, **KERNEL)
def error_norms(error: Array, y0: Array, y1: Array, rtol: float, atol: float) -> Array:
    """Root mean squares of error / (atol + rtol max(|y0|, |y1|)); NaN where y1 is not finite."""
    norms = np.empty(len(error))
    for sample in range(len(error)):
        total, overflow = 0.0, 0.0
        for i in range(error.shape[1]):
            before, after = abs(y0[sample, i]), abs(y1[sample, i])
            ratio = error[sample, i] / (atol + rtol * (before if before > after else after))
            total, overflow = total + ratio * ratio, overflow + 0 * after
        norms[sample] = np.sqrt(total / error.shape[1]) + overflow
    return norms


@kernel(**KERNEL)
def propose(
    t: Array, t1: Array, state: Array, max_step: float, active: Array, end: Array, h: Array
) -> None:
    for sample in range(len(t)):
        length = min(state[LENGTH, sample], max_step) if active[sample] else 0.0
        left = t1[sample] - t[sample]
        end[sample] = t1[sample] if length >= abs(left) else t[sample] + np.copysign(length, left)
        h[sample] = end[sample] - t[sample]


@kernel(**KERNEL)
def judge(errors: Array, h: Array, active: Array, order: int, state: Array) -> int:
    """Choose the next lengths, and count the rejected steps."""
    rejections = 0
    for sample in range(len(errors)):
        if active[sample]:
            error = errors[sample]
            factor = SAFETY * state[MEMORY, sample] * error ** (0.75 * MEMORY_EXPONENT - 1 / order)
            factor = max(min(factor, state[GREATEST, sample]), LEAST_FACTOR)
            state[LENGTH, sample] = abs(h[sample]) * factor
            state[MEMORY, sample] = min(max(error, 1e-4), 1.0) ** MEMORY_EXPONENT
            state[GREATEST, sample] = GREATEST_FACTOR if error <= 1 else 1.0
            rejections += error > 1
    return rejections
