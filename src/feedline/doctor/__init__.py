"""`feedline.diagnose`: does the loop wait for data, why, and what to change.

    loader -> LoaderSpec -> Experiment -> Evidence -> findings -> Report -> text, JSON, page
                               |
                               +- sample_profile, repeats, trial: each in a child process
                               +- step_loops: in the caller's process, where the model is

The dataset's code never runs in the caller's process, apart from `__len__`.
"""

from __future__ import annotations

import contextlib
import importlib.util
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from feedline.doctor.errors import DiagnosisError
from feedline.doctor.loader_spec import LoaderSpec, is_dataset
from feedline.randomness.generators import Generators, global_handles
from feedline.system.gpu_idle import device_in_use

if TYPE_CHECKING:
    from feedline.doctor.report import Report

__all__ = ["DiagnosisError", "diagnose"]

DEFAULT_SECONDS = 20.0
_EXTRA = ("jinja2", "matplotlib", "pyinstrument", "rich")


def require_extra() -> None:
    if missing := [name for name in _EXTRA if importlib.util.find_spec(name) is None]:
        raise ModuleNotFoundError(
            f'the doctor needs {", ".join(missing)}: install Feedline with its "doctor" extra',
            name=missing[0],
        )


def diagnose(
    loader: Any,
    step: Callable[[Any], object] | None = None,
    *,
    seconds: float = DEFAULT_SECONDS,
    steps: int | None = None,
    batch_size: int | None = None,
    progress: bool = True,
) -> Report:
    """Experiment with a loader, and report what slows it and what to change.

    Args:
        loader: Ours or torch's, a dataset, or a function that returns one of them.
        step: Takes a batch and trains on it. It is really called, many times.
        seconds: The longest that the experiments may take.
        steps: The most steps to time in each loop.
        batch_size: For a bare dataset, which is shuffled. 32 by default.
        progress: Whether to show a bar, if standard error is a terminal.

    Raises:
        DiagnosisError: If loading fails or hangs.
    """
    require_extra()
    from feedline.doctor.experiment import Experiment

    if step is not None and not callable(step):
        raise TypeError(f"step must be a function of one batch, not {type(step).__name__}")
    gpus = [] if (device := device_in_use()) is None else [device]  # A step's dropout draws there.
    generators = Generators(global_handles())
    with contextlib.ExitStack() as stack, torch.random.fork_rng(gpus):
        stack.callback(generators.restore, generators.save())
        if callable(loader) and not is_dataset(loader):
            loader = loader()
        experiment = Experiment(LoaderSpec.of(loader, batch_size), seconds, steps, progress)
        experiment.start()
        if step is not None:
            with contextlib.closing(experiment.batches_for_step()) as batches:
                for batch in batches:
                    step(batch)
        return experiment.finish()
