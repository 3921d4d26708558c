"""The one run loop: progress, checkpoints, resuming and the finished run folder."""

import time
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from odel2o.errors import InputError, Odel2oError
from odel2o.io.checkpoint import read_checkpoint, write_checkpoint
from odel2o.io.files import PathLike, to_json
from odel2o.io.run_folder import Run, check_destination, write_run
from odel2o.progress import progress_bar

SECONDS_BETWEEN_CHECKPOINTS = 10.0
MAX_HISTORY = 2000


class Trainer(Protocol):
    """A step depends only on the saved state, its index and its generator, so a resumed run
    ends exactly as an uninterrupted one."""

    steps: int

    def step(self, index: int, rng: np.random.Generator) -> dict[str, float] | None:
        """Train a little and return figures for the history, or None to stop early."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...

    def result(self) -> dict[str, Tensor]:
        """The tensors of the finished model."""


def train_run(
    trainer: Trainer,
    kind: str,
    settings: dict[str, Any],
    data: dict[str, Any],
    out: PathLike | None,
    *,
    fixed: dict[str, Tensor] | None = None,
    overwrite: bool = False,
    resume: bool = False,
    progress: bool = True,
) -> Run:
    """Train to the end and, unless `out` is None, write the run folder.

    `settings["seed"]` seeds the steps, and `fixed` tensors are saved beside the trained ones.
    Until the folder is written, all that exists on disk is the file `<out>.checkpoint`.
    """
    if settings["seed"] < 0:
        raise InputError(f"the seed must not be negative, got {settings['seed']}")
    checkpoint = None if out is None else Path(f"{Path(out).resolve()}.checkpoint")
    identity = to_json([kind, settings, data])
    record: dict[str, Any] = {"done": 0, "history": [], "seconds": 0.0, "cpu_seconds": 0.0}
    if out is not None:
        check_destination(out, overwrite)
    if checkpoint is not None and checkpoint.exists():
        if resume:
            record = _restore(trainer, checkpoint, identity)
        elif not overwrite:
            raise InputError(f"{out} has an interrupted training: pass --resume or --overwrite")
    try:
        _run_steps(trainer, settings["seed"], record, checkpoint, identity, progress)
        tensors = trainer.result() | (fixed or {})
    except Odel2oError:
        if checkpoint is not None:  # resuming would only meet the same failure
            checkpoint.unlink(missing_ok=True)
        raise
    summary = {key: record[key] for key in ("seconds", "cpu_seconds")} | {"steps": record["done"]}
    run = Run(kind, settings, tensors, data, record["history"], summary)
    if out is not None and checkpoint is not None:
        write_run(out, run, overwrite)
        checkpoint.unlink(missing_ok=True)
    return run


def _restore(trainer: Trainer, checkpoint: Path, identity: str) -> dict[str, Any]:
    saved = read_checkpoint(checkpoint)
    if saved["identity"] != identity:
        raise InputError(
            f"{checkpoint} comes from other data or settings: repeat the interrupted command, "
            "or pass --overwrite in place of --resume"
        )
    trainer.load_state_dict(saved["trainer"])
    return saved["record"]


def _run_steps(
    trainer: Trainer,
    seed: int,
    record: dict[str, Any],
    checkpoint: Path | None,
    identity: str,
    progress: bool,
) -> None:
    stride = trainer.steps // MAX_HISTORY + 1
    last_saved = time.monotonic()
    with progress_bar("training", trainer.steps, progress) as update:
        for index in range(record["done"], trainer.steps):
            wall, cpu = time.monotonic(), time.process_time()
            figures = trainer.step(index, np.random.default_rng([seed, index]))
            record["seconds"] += time.monotonic() - wall
            record["cpu_seconds"] += time.process_time() - cpu
            if figures is None:
                update(trainer.steps, "stopped early")
                break
            record["done"] = index + 1
            if index % stride == 0 or record["done"] == trainer.steps:
                record["history"].append(
                    {"step": index} | {k: float(v) for k, v in figures.items()}
                )
            update(index + 1, "  ".join(f"{name} {value:.4g}" for name, value in figures.items()))
            if checkpoint and time.monotonic() - last_saved >= SECONDS_BETWEEN_CHECKPOINTS:
                state = {"identity": identity, "record": record, "trainer": trainer.state_dict()}
                write_checkpoint(checkpoint, state)
                last_saved = time.monotonic()
