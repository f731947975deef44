"""What the workers and the training loop do to each other."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator

import torch

from feedline.doctor.evidence import NOTICEABLE, Evidence
from feedline.doctor.loader_spec import Setting
from feedline.doctor.results import Finding, gain_without
from feedline.reporting.display import counted, format_rate, format_seconds
from feedline.system.ranks import cores_per_rank

_CLEARLY = 1.4
_SLOW_START_S = 0.3
_LONG_START_S = 5.0
_HEAVY_OBJECTS = 100
_HEAVY_RECEIVE_S = 0.002
# Below this, it is the step and not the dataset that decides whether workers pay.
_COSTLY_BATCH_S = 0.005


def step_bound(evidence: Evidence) -> Iterator[Finding]:
    real, preloaded = evidence.own_loop, evidence.preloaded
    if real and preloaded and evidence.step_bound:
        yield Finding(
            "step-bound",
            "the step is the bottleneck",
            f"A step takes {format_seconds(preloaded.batch_s)} on preloaded batches, and "
            f"{format_seconds(real.batch_s)} in the real loop.",
            "Leave the loader as it is and profile the step, with torch.profiler for one. Mixed "
            "precision and torch.compile are the usual gains.",
        )


def _slow_start(evidence: Evidence) -> tuple[float, float] | None:
    """The extra wait for an epoch's first batch and its share of the epoch, if worth a mention."""
    if (own := evidence.own_trial) is None or own.timing.restart_s is None:
        return None
    start_s = max(0, own.timing.restart_s - own.timing.steady_s)
    epoch_s = (evidence.own_loop or own.timing).steady_s * (own.timing.epoch_batches or math.inf)
    share = start_s / (start_s + epoch_s)
    # In a short epoch, even a short start can be what the step waits for.
    dominant = evidence.own_loop and not evidence.step_bound and share > 0.25
    slow = start_s > (_SLOW_START_S if share > 0.1 else _LONG_START_S)
    return (start_s, share) if slow or dominant else None


def slow_start(evidence: Evidence) -> Iterator[Finding]:
    if start := _slow_start(evidence):
        start_s, share = start
        remedy = (
            "Loop with feedline's loader.epochs(n), which loads across the ends of epochs, or set "
            "persistent_workers=True. With seed=, all workers share the first batch."
        )
        if evidence.spec.persistent or not evidence.own_workers:
            remedy = (
                "Move what the sampler's or the stream's __iter__ prepares into __init__, or loop "
                "with workers and feedline's loader.epochs(n), which loads across epochs' ends."
            )
        yield Finding(
            "slow-start",
            "every epoch starts slowly",
            f"Each epoch waits an extra {format_seconds(start_s)} for its first batch"
            + (f", which is {share:.0%} of the epoch." if share > 0.01 else "."),
            remedy,
            gain=gain_without(share),
        )


def _receiving_is_heavy(evidence: Evidence) -> bool:
    own = evidence.own_trial
    if own is None or own.batch_objects < _HEAVY_OBJECTS or own.receive_s < _HEAVY_RECEIVE_S:
        return False
    if evidence.own_loop and evidence.preloaded:
        lost_s = evidence.own_loop.batch_s - evidence.preloaded.batch_s
        return not evidence.step_bound and own.receive_s > lost_s / 4
    return own.receive_s > own.timing.steady_s / 4


def heavy_batches(evidence: Evidence) -> Iterator[Finding]:
    if (own := evidence.own_trial) and _receiving_is_heavy(evidence):
        batch_s = evidence.own_loop.batch_s if evidence.own_loop else own.timing.steady_s
        yield Finding(
            "heavy-batches",
            "the trainer unpickles heavy batches",
            f"A batch is {counted(own.batch_objects, 'separate object')}, and rebuilding them "
            f"takes {format_seconds(own.receive_s)} of the training process's own time, which no "
            "worker can hide.",
            "Have collate_fn return a few large tensors or arrays, padded or joined with offsets, "
            "in place of many small objects.",
            gain=gain_without(own.receive_s / batch_s),
        )


def competing_for_cores(evidence: Evidence) -> Iterator[Finding]:
    real, preloaded, profile = evidence.own_loop, evidence.preloaded, evidence.profile
    if not (real and preloaded and evidence.own_workers) or evidence.step_bound:
        return
    if evidence.own_workers + torch.get_num_threads() <= cores_per_rank():
        return
    slowdown_s = real.step_s - preloaded.step_s
    computing_s = profile.batch_s * (1 - profile.blocked)
    # Unless the loop waits for the workers anyway, or they compute too little to be the cause.
    if (
        real.step_s > NOTICEABLE * preloaded.step_s
        and real.wait_s < 2 * slowdown_s < 8 * computing_s
    ):
        yield Finding(
            "competing-for-cores",
            "the workers compete with the step for cores",
            f"The step takes {format_seconds(preloaded.step_s)} alone and "
            f"{format_seconds(real.step_s)} beside {counted(evidence.own_workers, 'worker')}, on "
            f"{counted(cores_per_rank(), 'core')}.",
            "Use fewer workers, or lower torch.set_num_threads() until workers and threads fit "
            "the cores. If neither helps, make samples cheaper or get more cores.",
            gain=real.batch_s / (real.batch_s - slowdown_s),
        )


def workers_cost_more(evidence: Evidence) -> Iterator[Finding]:
    own, real = evidence.own_trial, evidence.own_loop
    none = evidence.trials.get(Setting(evidence.spec.setting.library, 0))
    if own is None or none is None or not own.workers or evidence.step_bound:
        return
    if _slow_start(evidence) or _receiving_is_heavy(evidence):
        return  # Those name the cause.
    cost_s, alone_s = real.wait_s if real else own.timing.batch_s, none.timing.batch_s
    if cost_s > _CLEARLY * alone_s:
        yield Finding(
            "workers-cost-more",
            "the workers cost more than they give",
            f"The loop waits {format_seconds(cost_s)} for a batch from "
            f"{counted(own.workers, 'worker')}, and could load it itself in "
            f"{format_seconds(alone_s)}.",
            "Set num_workers=0. For arrays in memory, feedline.ArrayDataset gathers a batch in "
            "one call.",
            gain=gain_without((cost_s - alone_s) / (real.batch_s if real else cost_s)),
        )


def too_few_workers(evidence: Evidence) -> Iterator[Finding]:
    own, setting = evidence.own_trial, evidence.suggestion
    trial = setting and evidence.trials.get(setting)
    gain = evidence.gain(setting)
    if not (own and trial and gain and setting) or trial.workers <= own.workers:
        return
    costly = evidence.profile.batch_s > _COSTLY_BATCH_S
    if gain > NOTICEABLE if evidence.own_loop else gain > _CLEARLY and costly:
        yield Finding(
            "too-few-workers",
            "there are too few workers",
            f"Loading alone gives {format_rate(evidence.rate(own.timing))} samples/s with "
            f"{counted(own.workers, 'worker')}, and {format_rate(evidence.rate(trial.timing))} "
            f"with {trial.workers}.",
            f"Use {setting.library}'s loader with num_workers={json.dumps(setting.workers)}.",
            gain=gain,
        )


def costly_samples(evidence: Evidence) -> Iterator[Finding]:
    """For a loop that loading slows, when no rule has named a cause."""
    profile = evidence.profile
    if evidence.own_loop is None or evidence.ceiling is None or evidence.step_bound:
        return
    # Cheap samples cannot be why the loop was slower. That is the machine's noise.
    if profile.batch_s > evidence.own_loop.batch_s * (1 - 1 / NOTICEABLE) / 2:
        yield Finding(
            "costly-samples",
            "loading cannot keep up with the step",
            f"A sample takes {format_seconds(profile.mean_s)}, and no single fault explains it.",
            "Make the hottest lines cheaper, keep their fixed part with feedline.Cached, or work "
            "on whole batches, in a batch_transform or on the GPU.",
            profile.hottest_place,
            evidence.ceiling,
        )


RULES = (
    step_bound,
    slow_start,
    heavy_batches,
    competing_for_cores,
    workers_cost_more,
    too_few_workers,
)
