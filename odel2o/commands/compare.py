"""Compare a trained optimizer with the baselines on test tasks."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from odel2o.commands.data import family_of, splits_of
from odel2o.errors import InputError, SolveError
from odel2o.io.files import PathLike, write_json
from odel2o.io.run_folder import REPORT
from odel2o.optimizers.contest import BASELINES, LBFGSB_WITH_METRIC, NESTEROV, Contest, Outcome
from odel2o.optimizers.learned import LearnedOptimizer, as_optimizer
from odel2o.problems.devices import usable_device
from odel2o.problems.family import task_size
from odel2o.progress import progress_bar
from odel2o.report.optimizer import save_figures

TEST_STREAM = 2**32  # no training step draws from it
MAX_TASKS = 10_000


def compare(
    run: PathLike | LearnedOptimizer,
    data: PathLike | None = None,
    *,
    tasks: int = 100,
    tol: float | None = None,
    max_evaluations: int = 3000,
    baselines: Sequence[str] = BASELINES,
    report: PathLike | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> dict[str, Any]:
    """Return the results, and save them with figures in `report`: by default, RUN/report."""
    model = as_optimizer(run)
    settings, tol = model.run.settings, model.tol if tol is None else tol
    if not 1 <= tasks <= MAX_TASKS or not tol > 0:
        raise InputError(f"compare needs 1 to {MAX_TASKS} tasks and a positive tolerance")
    if unknown := set(baselines) - set(BASELINES):
        raise InputError(f"unknown baseline {unknown.pop()!r}: choose from {list(BASELINES)}")
    splits, place = splits_of(model.run, data), usable_device(device)
    settings = settings | {"rows": task_size(settings["rows"], splits.test)}
    rng = np.random.default_rng([settings["seed"], TEST_STREAM])
    batch, x0 = family_of(settings, splits.test, place)(tasks, rng)
    training = family_of(settings, splits.train, place)
    contest = Contest(batch, x0, training, tol, max_evaluations, model.policy.metric)
    names = [n for n in baselines if n != LBFGSB_WITH_METRIC or model.policy.metric is not None]
    with progress_bar("comparing", len(names) + 1, progress) as update:
        minima = model.minimize(batch, x0, tol, max_evaluations)  # also loads the kernels
        if not minima.converged.any():
            raise SolveError(
                f"no task reached the tolerance {tol:g} in {max_evaluations} evaluations: the "
                f"gradient norm stops near {minima.gradient_norm.median():.2g}"
            )
        learned = f"learned, {settings['model']}"
        outcomes = {
            learned: Outcome.timed(lambda: model.minimize(batch, x0, tol, max_evaluations).norms)
        }
        for name in names:
            update(len(outcomes), name)
            outcomes[name] = contest.run(name)
        update(len(outcomes))
    results = {
        "data": splits.record["name"],
        "loss": settings["loss"],
        "model": settings["model"],
        "tol": tol,
        "tasks": tasks,
        "rows": settings["rows"],
        "max_evaluations": max_evaluations,
        "handed_over": int(minima.handed_over.sum()),
        "methods": _rows(outcomes, tol, max_evaluations),
    }
    if report is None and not isinstance(run, LearnedOptimizer):
        report = Path(run) / REPORT
    if report is not None:
        write_json(Path(report) / "compare.json", results)
        save_figures(Path(report), model, results, outcomes, batch, x0)
    return results


def _rows(outcomes: dict[str, Outcome], tol: float, limit: int) -> list[dict[str, Any]]:
    counts = {name: outcome.evaluations(tol, limit) for name, outcome in outcomes.items()}
    return [
        {
            "method": name,
            "evaluations": float(counts[name].mean()),
            "most_evaluations": int(counts[name].max()),
            "reached": int(outcome.reached(tol).sum()),
            "ms_per_task": 1e3 * outcome.seconds / len(counts[name]),
            "ratio_to_nesterov": float(counts[NESTEROV].mean() / counts[name].mean())
            if NESTEROV in counts
            else None,
            "step_multiple": outcome.step_multiple,
        }
        for name, outcome in outcomes.items()
    ]
