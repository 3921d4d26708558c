"""A differentiable ODE solver with per-sample events, and the fast optimizers that it learns."""

import importlib
from typing import Any

__version__ = "0.1.0"

# Names load on first use: importing PyTorch takes longer than `odel2o --help` may.
_NAMES_BY_MODULE = {
    "commands.certify": ["certify"],
    "commands.compare": ["compare", "draw_tasks"],
    "commands.demo": ["demo"],
    "commands.fit": ["fit"],
    "commands.train": ["train"],
    "errors": ["InputError", "Odel2oError", "SolveError"],
    "flows.conditions": ["convergence_margins", "stability_indicator", "stable_curvature"],
    "flows.models": ["HessianDampedFlow", "PolynomialFlow", "SplineFlow"],
    "flows.stopping": ["solve_flow", "stopping_time"],
    "io.catalogue": ["find_data"],
    "loading": ["load"],
    "optimizers.contest": ["BASELINES", "run_baseline"],
    "optimizers.learned": ["LearnedOptimizer"],
    "problems.family": ["starting_point"],
    "problems.linear": ["Logistic", "Lp"],
    "problems.objective": ["Objective"],
    "ranks": ["sharded"],
    "solver.api": ["solve"],
    "solver.events": ["Event"],
    "solver.field": ["Iteration"],
    "solver.solution": ["Solution", "Status"],
    "solver.torchdiffeq_api": ["odeint", "odeint_adjoint", "odeint_event"],
}
_MODULE_OF = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names}
_SYSTEMS = ("sparse", "mri", "num")

__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name in _SYSTEMS:
        return importlib.import_module(f"odel2o.{name}")
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'odel2o' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"odel2o.{_MODULE_OF[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, *_SYSTEMS]
