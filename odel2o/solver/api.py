"""`solve`: check the arguments, put the parts together, run the loop."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from odel2o.errors import InputError
from odel2o.progress import progress_bar
from odel2o.solver.adaptive import AdaptiveSteps
from odel2o.solver.adjoint import StepAdjoint
from odel2o.solver.assembly import Outputs
from odel2o.solver.backprop import Backprop
from odel2o.solver.control import Control, FixedSteps, to_host
from odel2o.solver.detection import EventWatch
from odel2o.solver.events import Event
from odel2o.solver.field import FusedField, Iteration
from odel2o.solver.fused import FusedRungeKutta
from odel2o.solver.fused_adjoint import FusedAdjoint
from odel2o.solver.loop import Integration
from odel2o.solver.methods import find_tableau, make_stepper
from odel2o.solver.solution import Solution
from odel2o.solver.state import Layout, State
from odel2o.solver.system import System
from odel2o.solver.tableau import Tableau

DEFAULT_MAX_STEPS = 100_000
MAX_FIXED_STEPS = 10**8
STORED_BYTES = {"stored": 2**31, "checkpoint": 0}
Time = float | Tensor | np.ndarray


def solve(
    field: Callable[[Tensor, Any], Any] | Iteration,
    y0: State,
    t0: Time,
    t1: Time,
    method: str | Tableau = "dopri5",
    step: float | np.ndarray | None = None,
    rtol: Any = 1e-6,
    atol: Any = 1e-8,
    events: Sequence[Event] | Event | None = (),
    save_at: Any = None,
    on_failure: str = "raise",
    *,
    adjoint: str = "backprop",
    dense: bool = False,
    max_steps: int | None = None,
    first_step: float | None = None,
    max_step: float = math.inf,
    progress: bool = False,
    compile: bool = False,
) -> Solution:
    """Solve y' = field(t, y) from t0 to t1 for a batch of independent samples.

    t is (B,), and y is (B, ...) or a tuple of such. Each sample has its own time, steps, events
    and status. docs/solver.md describes every argument.
    """
    if on_failure not in ("raise", "status"):
        raise InputError(f"on_failure must be 'raise' or 'status', got {on_failure!r}")
    layout = Layout(y0)
    start, end = _host_times(t0, "t0", layout), _host_times(t1, "t1", layout)
    if np.count_nonzero(np.isfinite(start) & (end == end)) < layout.batch:
        raise InputError("t0 must be finite, and t1 must not be NaN")
    shift = None
    if isinstance(t0, Tensor) and t0.requires_grad and torch.is_grad_enabled():
        shift = (t0 - t0.detach()).to(layout.device, layout.dtype).expand(layout.batch)
    system = System(field, layout, shift, (start, end))
    tape = _make_tape(system, method, adjoint, compile)
    control: Control
    if step is not None:
        control, limit = _fixed_steps(start, end, step)
    elif tape.stepper.error_order is None:
        raise InputError("this method has no error estimate: give it a step")
    else:
        tolerances = _tolerances(rtol, atol, layout)
        if not max_step > 0 or not (first_step is None or first_step > 0):
            raise InputError("first_step and max_step must be positive")
        order, limit = tape.stepper.error_order, DEFAULT_MAX_STEPS
        control = AdaptiveSteps(start, end, system, order, tolerances, first_step, max_step)
    events = [events] if isinstance(events, Event) else events
    watch = EventWatch(events, system, tape) if events else None
    outputs = Outputs(system, control, tape, watch, t1, save_at, dense)
    limit = limit if max_steps is None else max_steps
    run = Integration(system, control, tape, watch, outputs.observers, limit, on_failure == "raise")
    flat = layout.flatten(y0)
    flat = flat if flat.requires_grad else flat.detach()  # a field may flag its argument
    with np.errstate(all="ignore"):
        if progress:
            with progress_bar("solving", 1.0) as update:
                run.run(flat, _reporter(update))
        else:
            run.run(flat, None)
        return outputs.solution(run, flat)


def _host_times(time: Time, name: str, layout: Layout) -> np.ndarray:
    if isinstance(time, int | float):
        return np.array([time], dtype=np.float64).repeat(layout.batch)
    array = to_host(time) if isinstance(time, Tensor) else np.asarray(time, dtype=np.float64)
    if array.shape not in ((), (1,), (layout.batch,)):
        raise InputError(
            f"{name} must be a number or have shape ({layout.batch},), got {array.shape}"
        )
    return np.broadcast_to(array, layout.batch).copy()


def _make_tape(system: System, method: str | Tableau, adjoint: str, compile: bool) -> Backprop:
    if adjoint != "backprop" and adjoint not in STORED_BYTES:
        raise InputError(f"adjoint must be 'backprop', 'stored' or 'checkpoint', got {adjoint!r}")
    records = torch.is_grad_enabled()
    tableau = method if isinstance(method, Tableau) else find_tableau(method)
    fused = adjoint != "backprop" and isinstance(system.field, FusedField)
    if fused and tableau is not None and system.layout.device.type == "cpu":
        budget = STORED_BYTES[adjoint] if records else 0
        return FusedAdjoint(system, FusedRungeKutta(system, tableau), budget)
    stepper = make_stepper(method, system, compile)
    if adjoint == "backprop" or not records:
        return Backprop(system, stepper)
    return StepAdjoint(system, stepper, STORED_BYTES[adjoint])


def _fixed_steps(start: np.ndarray, end: np.ndarray, step: Any) -> tuple[Control, float]:
    if not (isinstance(step, np.ndarray) and step.ndim == 1):
        step = float(step)
        if not 0 < step < math.inf:
            raise InputError(f"step must be positive, also in reversed time, got {step}")
    control = FixedSteps(start, end, step)
    most = control.most
    if MAX_FIXED_STEPS < most < math.inf:
        raise InputError(f"step {step} needs {most:.3g} steps; the limit is {MAX_FIXED_STEPS:.0e}")
    return control, DEFAULT_MAX_STEPS if most == math.inf else math.inf


def _tolerances(rtol: Any, atol: Any, layout: Layout) -> tuple[Any, Any]:
    rtol, atol = (t if isinstance(t, int | float) else layout.spread(t) for t in (rtol, atol))
    valid = (rtol >= 0) & (atol >= 0) & (rtol + atol > 0)
    if not (valid.all() if isinstance(valid, Tensor) else valid):
        raise InputError("rtol and atol must not be negative, nor both zero")
    return rtol, atol


def _reporter(update: Callable[..., None]) -> Callable[[Integration], None]:
    def report(run: Integration) -> None:
        control = run.control
        done = np.where(run.active, (control.t - control.t0) / (control.t1 - control.t0), 1.0)
        update(done.min(), f"{np.count_nonzero(run.active)} samples running")

    return report
