"""Newton's steps on one linear model, to reach a minimum that a small gradient does not show.

A gradient's norm depends on the columns' units. It is small far from the minimum if a column has a
large offset, as dates do, or an outlier, or if one class is rare. Newton's predicted gain is not.
"""

from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import scipy.special
import torch
from torch import Tensor

from odel2o.problems.family import column_scale
from odel2o.problems.linear import LinearTasks
from odel2o.problems.losses import LOGISTIC, loss_curvature
from odel2o.problems.tasks import host_array

SMALL_GAIN = 1e-4  # of the loss
MOST_COLUMNS, WIDE_FILL = 1000, 0.1
MOST_STEPS, MOST_HALVINGS = 60, 40
SAMPLED_ROWS, BLOCK_ENTRIES = 2000, 2**20
ROUNDING = 1e-11  # of an eigenvalue of a Hessian with a unit diagonal


class Descent(NamedTuple):
    x: Tensor
    steps: int
    evaluations: int
    was_near: bool  # whether the start had only a small gain left


def descend(tasks: LinearTasks, x: Tensor) -> Descent:
    """Move the coefficients of the fullest columns until only a small gain is left."""
    chosen = _fullest_columns(tasks.matrix)
    if not len(chosen):
        return Descent(x, 0, 0, True)
    block = tasks.matrix if len(chosen) == tasks.dimension else tasks.matrix[:, chosen]
    # An outlier's curvature hides the other rows' gain, by about the factor that it lies out.
    share = SMALL_GAIN / _farthest_outlier(block)
    value, gradient = tasks.value_and_gradient(x)
    first, steps, evaluations = value.item(), 0, 1
    while steps < MOST_STEPS:
        slope, step = host_array(gradient)[0, chosen], np.zeros(x.shape)
        step[0, chosen] = _newton_step(tasks, block, x, slope)
        gain, steps = -slope @ step[0, chosen] / 2, steps + 1
        last = gain <= share * _size_of_loss(tasks, value.item())
        for halvings in range(1 if last else MOST_HALVINGS):
            trial = x + torch.from_numpy(step / 2**halvings).to(x)
            found, evaluations = tasks.value_and_gradient(trial), evaluations + 1
            if found[0] < value:
                x, (value, gradient) = trial, found
                break
        else:
            break
        if last:
            break
    was_near = first - value.item() <= SMALL_GAIN * _size_of_loss(tasks, first)
    return Descent(x, steps, evaluations, was_near)


def _size_of_loss(tasks: LinearTasks, value: float) -> float:
    """The logistic loss of separable classes has no minimum, so it is sized by their entropy."""
    if tasks.power != LOGISTIC:
        return value
    positive = (tasks.labels > 0).mean()
    return float(scipy.special.entr([positive, 1 - positive]).sum())


def _fullest_columns(matrix: Any) -> np.ndarray:
    fill = (matrix != 0).sum(axis=0) / matrix.shape[0]
    fullest = np.argsort(-fill, kind="stable")[:MOST_COLUMNS]
    return np.sort(fullest[fill[fullest] > (WIDE_FILL if len(fill) > MOST_COLUMNS else 0)])


def _farthest_outlier(block: Any) -> float:
    """The largest ratio of an entry to the median nonzero entry of its column."""
    sample = _dense(abs(block[:: block.shape[0] // SAMPLED_ROWS + 1]))
    typical = np.ma.median(np.ma.masked_equal(sample, 0), axis=0).filled(np.inf)
    return max(1.0, float((column_scale(block) / typical).max()))


def _newton_step(tasks: LinearTasks, block: Any, x: Tensor, slope: np.ndarray) -> np.ndarray:
    """It does not move where columns depend on each other, as one-hot ones do."""
    predictions = torch.from_numpy(tasks.matrix @ host_array(x)[0])
    weights = loss_curvature(tasks.power, predictions, torch.from_numpy(tasks.labels)).numpy()
    roots = np.sqrt(weights / len(weights))
    hessian = _gram(block, roots) + tasks.l2 * np.eye(len(slope))
    unit = np.sqrt(np.maximum(hessian.diagonal(), 1e-200))
    curvatures, axes = np.linalg.eigh(hessian / unit / unit[:, None])
    axes /= unit[:, None]
    # Squaring rounds the least curvatures away, so the rows measure those directions again.
    if (flat := curvatures < ROUNDING).any():
        basis = axes[:, flat]
        again = _gram(block, roots, basis) + tasks.l2 * basis.T @ basis
        curvatures[flat], turn = np.linalg.eigh(again)
        axes[:, flat] = basis @ turn
    curved = curvatures > ROUNDING**2
    return -axes[:, curved] @ (slope @ axes[:, curved] / curvatures[curved])


def _gram(block: Any, roots: np.ndarray, basis: np.ndarray | None = None) -> np.ndarray:
    """B'B for B = diag(roots) block basis, a few rows at a time."""
    total: Any = 0.0
    for top in range(0, len(roots), height := BLOCK_ENTRIES // block.shape[1]):
        rows = block[top : top + height]
        weighted = (rows if basis is None else rows @ basis) * roots[top : top + height, None]
        total += _dense(weighted.T @ weighted)
    return total


def _dense(matrix: Any) -> np.ndarray:
    return matrix.toarray() if scipy.sparse.issparse(matrix) else matrix
