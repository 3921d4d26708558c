"""`Vamp.layer` fused for the CPU, where no gradient is wanted. A test holds the two equal."""

from typing import TYPE_CHECKING

import numba
import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

if TYPE_CHECKING:
    from odel2o.unrolled.sparse.vamp import Vamp

NOISE_LEVELS = 32
MAX_DIVERGENCE = 0.5  # above it, the Onsager term would amplify the last layer's error
MAX_RESIDUAL_RISE = 2.0  # in squared norm; dropping a false entry rightly raises the residual
_NEGLIGIBLE_LOG_ODDS = -36.0
_TABLES = ("precisions", "filters", "evidence", "variances", "curves", "atoms", "squares")
_REORDER = {"reassoc", "contract", "arcp", "nsz", "nnan"}


def layer(network: "Vamp", state: Tensor, constants: Tensor) -> Tensor:
    old, known = state.contiguous().numpy(), constants.contiguous().numpy()
    filtered = np.empty((len(old), network.rows), old.dtype)
    variance, new = np.empty(len(old)), np.empty_like(old)
    precisions, filters, evidence, variances, curves, atoms, squares = (
        getattr(network, name).detach().numpy() for name in _TABLES
    )
    _filter(
        old, known, network.measured, precisions, filters, evidence, variances, filtered, variance
    )
    step = torch.from_numpy(filtered).mm(network.dictionary).numpy()
    _denoise(old, known, step, filtered, variance, curves, atoms, squares, new)
    return torch.from_numpy(new)


@numba.njit(cache=True, parallel=True, fastmath=_REORDER, error_model="numpy")
def _filter(
    state: ndarray,
    constants: ndarray,
    measured: int,
    precisions: ndarray,
    filters: ndarray,
    evidence: ndarray,
    variances: ndarray,
    filtered: ndarray,
    variance: ndarray,
) -> None:
    rows = filtered.shape[1]
    for i in numba.prange(len(state)):
        p, floor = state[i, -rows - 1 : -1], constants[i, -1]
        variance[i] = _filter_signal(
            p, floor, measured, precisions, filters, evidence, variances, filtered[i]
        )


@numba.njit(cache=True, fastmath=_REORDER, error_model="numpy")
def _filter_signal(
    p: ndarray,
    floor: float,
    measured: int,
    precisions: ndarray,
    filters: ndarray,
    evidence: ndarray,
    variances: ndarray,
    filtered: ndarray,
) -> float:
    real = p.dtype.type
    energies, odds = np.empty((2, NOISE_LEVELS), p.dtype)
    for j in range(len(p)):
        filtered[j] = p[j] * p[j]
    best = real(-1e30)
    for level in range(NOISE_LEVELS):
        energy = real(floor)
        for j in range(len(p)):
            energy += filtered[j] * precisions[level, j]
        energies[level] = energy
        odds[level] = evidence[level] - real(measured / 2) * np.log(energy)
        best = max(best, odds[level])
    for j in range(len(p)):
        filtered[j] = 0
    total, variance = real(0), 0.0
    for level in range(NOISE_LEVELS):
        if odds[level] - best > _NEGLIGIBLE_LOG_ODDS:
            weight = np.exp(odds[level] - best)
            total += weight
            variance += weight * energies[level] * variances[level]
            for j in range(len(p)):
                filtered[j] += weight * filters[level, j]
    for j in range(len(p)):
        filtered[j] *= p[j] / total
    return variance / total + floor


@numba.njit(cache=True, parallel=True, fastmath=_REORDER, error_model="numpy")
def _denoise(
    state: ndarray,
    constants: ndarray,
    step: ndarray,
    filtered: ndarray,
    variance: ndarray,
    curves: ndarray,
    atoms: ndarray,
    squares: ndarray,
    new: ndarray,
) -> None:
    for i in numba.prange(len(state)):
        _denoise_signal(
            state[i],
            constants[i],
            step[i],
            filtered[i],
            variance[i],
            curves,
            atoms,
            squares,
            new[i],
        )


@numba.njit(cache=True, fastmath=_REORDER, error_model="numpy")
def _denoise_signal(
    state: ndarray,
    constants: ndarray,
    step: ndarray,
    filtered: ndarray,
    variance: float,
    curves: ndarray,
    atoms: ndarray,
    squares: ndarray,
    new: ndarray,
) -> None:
    real = state.dtype.type
    columns, rows = atoms.shape
    half, power = columns + rows, constants[rows]
    point, p = state[half : half + columns], state[half + columns : -1]
    x, r = new[:columns], new[columns:half]
    new_point, new_p = new[half : half + columns], new[half + columns : -1]

    q = np.sqrt(np.sqrt(variance / (variance + power)))
    width = _curve(curves, 1, q)
    onset, scale = real(_curve(curves, 0, q) / width), real(1 / (np.sqrt(variance) * width))
    height = real(1 / (1 + _curve(curves, 2, q) * variance / power))
    slope, one = real(0), real(1)
    for j in range(columns):
        v = point[j] + step[j]
        u = abs(v) * scale
        ramp = min(max(u - onset, real(0)), one)
        gate = ramp * ramp * (real(3) - real(2) * ramp)
        x[j] = v * gate * height
        slope += gate + real(6) * u * ramp * (one - ramp)

    divergence = min(_curve(curves, 3, q) * slope * height / columns, MAX_DIVERGENCE)
    reach, rate = real(divergence / (1 - divergence)), real(1 / (1 + _curve(curves, 4, q)))
    _sparse_residual(constants, x, atoms, r)
    for j in range(columns):
        new_point[j] = point[j] + rate * (x[j] + reach * (x[j] - point[j] - step[j]) - point[j])
    misfit = real(0)
    for j in range(rows):
        new_p[j] = p[j] + rate * (r[j] + reach * (r[j] - p[j] + filtered[j] * squares[j]) - p[j])
        misfit += r[j] * r[j]

    new[-1] = min(state[-1], misfit)
    if misfit > MAX_RESIDUAL_RISE * state[-1]:
        for j in range(half):
            new[j] = state[j]


@numba.njit(cache=True, fastmath=_REORDER)
def _curve(curves: ndarray, column: int, q: float) -> float:
    a, b, c, d = (
        np.log(curves[0, column]),
        np.log(curves[1, column]),
        np.log(curves[2, column]),
        np.log(curves[3, column]),
    )
    return np.exp((1 - q) ** 2 * ((1 - q) * a + 3 * q * b) + q**2 * (3 * (1 - q) * c + q * d))


@numba.njit(cache=True, fastmath=_REORDER)
def _sparse_residual(y: ndarray, x: ndarray, atoms: ndarray, r: ndarray) -> None:
    """r = y - D x over the nonzeros of x, four atoms to a pass over r."""
    support, count = np.empty(len(x) + 1, np.int32), 0
    for j in range(len(x)):
        support[count] = j
        count += x[j] != 0
    for i in range(len(r)):
        r[i] = y[i]
    for at in range(0, count - 3, 4):
        a, b, c, d = support[at], support[at + 1], support[at + 2], support[at + 3]
        xa, xb, xc, xd = x[a], x[b], x[c], x[d]
        for i in range(len(r)):
            r[i] -= xa * atoms[a, i] + xb * atoms[b, i] + xc * atoms[c, i] + xd * atoms[d, i]
    for a in support[count - count % 4 : count]:
        xa = x[a]
        for i in range(len(r)):
            r[i] -= xa * atoms[a, i]
