"""Butcher tableaux of explicit methods, and the interpolants derived from them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.polynomial import Chebyshev

# Cubic Hermite interpolation: rising powers 1..3 by (y1 - y0, h f0, h f1).
HERMITE = np.array([[0.0, 1, 0], [3, -2, -1], [-2, 1, 1]])
Tree = tuple[int, float, np.ndarray]  # order, density and elementary weights of a rooted tree


@dataclass(frozen=True, eq=False)
class Tableau:
    """The last row of `a` is the solution's weights: its slope starts the next step."""

    a: np.ndarray
    order: int
    dense_order: int
    error: np.ndarray | None = None  # weights of the error estimate
    error_order: int | None = None

    @classmethod
    def from_rows(
        cls,
        rows: Sequence[Sequence[float]],
        order: int,
        dense_order: int = 3,
        error: Sequence[float] | None = None,
        error_order: int | None = None,
    ) -> "Tableau":
        a = np.zeros((len(rows) + 1, len(rows) + 1))
        for stage, row in enumerate(rows, start=1):
            a[stage, : len(row)] = row
        if error is None:
            return cls(a, order, dense_order)
        return cls(a, order, dense_order, np.array(error), error_order or order)

    @cached_property
    def nodes(self) -> np.ndarray:
        nodes = self.a.sum(axis=1)
        return np.where(np.abs(nodes - 1) < 1e-12, 1.0, nodes)

    @cached_property
    def dense(self) -> np.ndarray:
        """Weights of the stages for each power of the step's fraction."""
        if self.dense_order == 1:
            return self.a[-1:]
        unit = np.eye(len(self.a))
        dense = np.zeros((max(3, self.dense_order), len(self.a)))
        dense[:3] = HERMITE @ np.stack((self.a[-1], unit[0], unit[-1]))
        for power, weights in enumerate(_hermite_correction(self.a, self.dense_order)):
            dense[power + 1 : power + 4] += np.outer([1, -2, 1], weights)
        return dense


def _hermite_correction(a: np.ndarray, order: int) -> np.ndarray:
    """Weights d_j such that Hermite + x^2 (1 - x)^2 sum d_j x^j has the given order.

    What freedom remains minimises the error terms of the next order at the step's middle.
    """
    count = order - 3
    if count <= 0:
        return np.zeros((0, len(a)))
    trees = _rooted_trees(a, order + 1)
    weights = np.array([tree[2] for tree in trees])
    exact = np.array([tree[0] <= order for tree in trees])
    # x^r less its Hermite interpolant is x^2 (1 - x)^2 sum_j (r - 3 - j) x^j.
    targets = np.array(
        [[max(r - 3 - j, 0) / density for j in range(count + 1)] for r, density, _ in trees]
    )
    inverse = np.linalg.pinv(weights[exact], rcond=1e-11)
    correction = inverse @ targets[exact, :count]
    free = np.eye(len(a)) - inverse @ weights[exact]
    middle = 0.5 ** np.arange(count + 1)
    residual = targets[~exact] @ middle - weights[~exact] @ correction @ middle[:count]
    correction[:, 0] += free @ np.linalg.lstsq(weights[~exact] @ free, residual, rcond=1e-6)[0]
    return correction.T


def _rooted_trees(a: np.ndarray, order: int) -> list[Tree]:
    def forests(size: int, first: int) -> Iterator[tuple[float, np.ndarray]]:
        if size == 0:
            yield 1.0, np.ones(len(a))
        for index, (child_size, child_density, child) in enumerate(trees[first:], start=first):
            if child_size <= size:
                for density, weights in forests(size - child_size, index):
                    yield density * child_density, weights * (a @ child)

    trees: list[Tree] = []
    for size in range(1, order + 1):
        trees += [(size, size * density, weights) for density, weights in forests(size - 1, 0)]
    return trees


def chebyshev_tableau(stages: int) -> Tableau:
    """Second-order Runge-Kutta-Chebyshev, stable on about [-0.65 stages^2, 0]."""
    w0 = 1 + 2 / 13 / stages**2
    value, slope, bend = np.array(
        [[Chebyshev.basis(j).deriv(m)(w0) for j in range(stages + 1)] for m in range(3)]
    )
    w1 = slope[-1] / bend[-1]
    b = np.concatenate(([0.0, 0.0], bend[2:] / slope[2:] ** 2))
    b[:2] = b[2]
    a = np.zeros((stages + 1, stages + 1))
    a[1, 0] = b[1] * w1
    for j in range(2, stages + 1):
        a[j] = b[j] * (2 * w0 * a[j - 1] / b[j - 1] - a[j - 2] / b[j - 2])
        gain = 2 * b[j] * w1 / b[j - 1]
        a[j, j - 1] += gain
        a[j, 0] -= (1 - b[j - 1] * value[j - 1]) * gain
    error = -0.8 * a[-1]
    error[[0, -1]] += 0.4
    return Tableau(a, order=2, dense_order=3, error=error, error_order=3)
