"""The learned optimizer and the baselines on the same tasks, counted the same way."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from odel2o.flows.metric import Metric
from odel2o.io.labelled import Rows
from odel2o.optimizers import baselines
from odel2o.optimizers.search import Oracle, oracle_of
from odel2o.problems.family import RowFamily, smoothness
from odel2o.problems.linear import LinearTasks
from odel2o.problems.tasks import host_array

NESTEROV = "Nesterov, step 1/L"
LBFGSB = "L-BFGS-B"
LBFGSB_WITH_METRIC = "L-BFGS-B, learned metric"
AT_ONE_OVER_L = {
    "gradient descent, step 1/L": baselines.gradient_descent,
    NESTEROV: baselines.nesterov,
    "Nesterov, backtracking": baselines.backtracking_nesterov,
}
TUNED = {
    "Nesterov, restart, tuned step": baselines.restarted_nesterov,
    "OGM, tuned step": baselines.optimized_gradient,
    "IGAHD, tuned step": baselines.igahd,
}
BASELINES = (*AT_ONE_OVER_L, *TUNED, LBFGSB, LBFGSB_WITH_METRIC)
TUNING_TASKS = 12


@dataclass
class Outcome:
    norms: np.ndarray  # (evaluations, tasks); NaN after a task's end
    seconds: float
    step_multiple: float | None = None

    @classmethod
    def timed(cls, run: Callable[[], np.ndarray], step_multiple: float | None = None) -> "Outcome":
        start = time.perf_counter()
        norms = run()
        return cls(norms, time.perf_counter() - start, step_multiple)

    def reached(self, tol: float) -> np.ndarray:
        return (self.norms <= tol).any(axis=0)

    def evaluations(self, tol: float, limit: int) -> np.ndarray:
        """A task that never reached the tolerance counts as the limit."""
        return np.where(self.reached(tol), (~np.isnan(self.norms)).sum(axis=0), limit)


@dataclass
class Contest:
    """Steps are tuned on tasks from `training`."""

    tasks: LinearTasks
    x0: Tensor
    training: RowFamily
    tol: float
    limit: int
    metric: Metric | None = None

    def run(self, name: str) -> Outcome:
        if name in (LBFGSB, LBFGSB_WITH_METRIC):
            return self._lbfgsb(self.metric if name == LBFGSB_WITH_METRIC else None)
        rule, multiple = (AT_ONE_OVER_L | TUNED)[name], None
        if name in TUNED:
            practice = _first_order(*self.training(TUNING_TASKS, np.random.default_rng(0)))
            multiple = baselines.tuned_multiple(rule, *practice, self.tol, self.limit)
        oracle, x0, rate = _first_order(
            self.tasks, self.x0, values=rule is baselines.backtracking_nesterov
        )
        run = partial(
            baselines.run_rule, rule, oracle, x0, (multiple or 1) * rate, self.tol, self.limit
        )
        return Outcome.timed(run, multiple)

    def _lbfgsb(self, metric: Metric | None) -> Outcome:
        singles = [
            self.training.tasks([Rows(*self.tasks.rows_of(i))]) for i in range(self.tasks.size)
        ]
        oracles = [oracle_of(single, self.x0[:1]) for single in singles]

        def run() -> np.ndarray:
            starts = zip(oracles, host_array(self.x0), strict=True)
            traces = [baselines.run_lbfgsb(o, x0, self.tol, self.limit, metric) for o, x0 in starts]
            norms = np.full((max(map(len, traces)), len(traces)), np.nan)
            for task, trace in enumerate(traces):
                norms[: len(trace), task] = trace
            return norms

        return Outcome.timed(run)


def _first_order(
    tasks: LinearTasks, x0: Tensor, values: bool = False
) -> tuple[Oracle, np.ndarray, np.ndarray]:
    """An oracle, the starts and 1/L. A method that ignores values does not pay for them."""
    oracle, host, unused = oracle_of(tasks, x0), tasks.host, np.zeros(len(x0))
    if host is not None and x0.device.type == "cpu" and not values:

        def oracle(x: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            return unused, host.gradient(x, active)

    return oracle, host_array(x0), 1 / host_array(smoothness(tasks, x0.device))
