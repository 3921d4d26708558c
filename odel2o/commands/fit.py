"""Fit one whole data set with a trained optimizer."""

from dataclasses import dataclass

import numpy as np

from odel2o.commands.data import columns_of, family_of, read_rows
from odel2o.errors import SolveError
from odel2o.io.files import PathLike, write_npy
from odel2o.optimizers.learned import LearnedOptimizer, as_optimizer
from odel2o.problems.devices import usable_device
from odel2o.problems.family import scaled, starting_point


@dataclass(frozen=True)
class Fit:
    coefficients: np.ndarray  # in the data's own units: predictions are features @ coefficients
    loss: float
    gradient_norm: float  # with the columns scaled as in training
    evaluations: int


def fit(
    run: PathLike | LearnedOptimizer,
    data: PathLike,
    out: PathLike | None = None,
    *,
    tol: float | None = None,
    label: str | None = None,
    device: str = "cpu",
) -> Fit:
    """Minimise the run's loss over all rows of `data`; given `out`, save the coefficients."""
    model = as_optimizer(run)
    settings, known = model.run.settings, columns_of(model.run)
    (rows,), _ = read_rows(data, settings["loss"], label, known, with_test=False)
    assert model.column_scale is not None
    tasks = family_of(settings, rows).tasks([scaled(rows, model.column_scale)])
    minima = model.minimize(tasks, starting_point(tasks, usable_device(device)), tol)
    norm, evaluations = minima.gradient_norm.item(), int(minima.evaluations)
    if not minima.converged:
        raise SolveError(
            f"the tolerance {model.tol if tol is None else tol:g} was not reached: the gradient "
            f"norm is {norm:.2g} after {evaluations} evaluations; loosen the tolerance"
        )
    coefficients = minima.x[0].numpy(force=True) / model.column_scale
    if out is not None:
        write_npy(out, coefficients)
    return Fit(coefficients, minima.value.item(), norm, evaluations)
