"""What the workers and the training loop do to each other."""

from __future__ import annotations

import json
from collections.abc import Iterator

import torch

from feedline.doctor.evidence import NOTICEABLE, Evidence
from feedline.doctor.findings.finding import Finding, gain_without
from feedline.doctor.subject import Setting
from feedline.reporting.display import counted, format_rate, format_seconds
from feedline.tuning.monitor import cores_per_rank

_CLEARLY = 1.4
_SLOW_START_S = 0.3
_LONG_START_S = 5.0
_HEAVY_OBJECTS = 100
_HEAVY_RECEIVE_S = 0.002
# Below this, it is the step and not the dataset that decides whether workers pay.
_COSTLY_BATCH_S = 0.005


def step_is_the_limit(evidence: Evidence) -> Iterator[Finding]:
    real, preloaded = evidence.real, evidence.preloaded
    if real and preloaded and evidence.step_bound:
        yield Finding(
            "step-bound",
            "the step is the bottleneck",
            f"A step takes {format_seconds(preloaded.batch_s)} on preloaded batches, and "
            f"{format_seconds(real.batch_s)} in the real loop.",
            "Leave the loader as it is and profile the step, with torch.profiler for one. Mixed "
            "precision and torch.compile are the usual gains.",
        )


def _start_s(evidence: Evidence) -> float:
    """How much longer the loop waits for an epoch's first batch than for any other."""
    own, survey = evidence.own, evidence.survey
    if own is None or own.timing.restart_s is None:
        return 0
    start_s = own.timing.restart_s - own.timing.steady_s
    if own.workers > 1 and not evidence.subject.options.seeded:
        # The trial may have used smaller batches, and one worker loads a whole first batch.
        left_out = survey.batch_size - evidence.trial_batch_size
        start_s += left_out * survey.mean_s * (1 - 1 / own.workers)
    return start_s


def _start_share(evidence: Evidence) -> float:
    """Of an epoch, if the start is slow enough to mention."""
    own, start_s = evidence.own, _start_s(evidence)
    if own is None:
        return 0
    scale = evidence.survey.batch_size / evidence.trial_batch_size
    batch_s = evidence.real.steady_s if evidence.real else own.timing.steady_s * scale
    share = start_s / (start_s + batch_s * (own.timing.epoch_batches or 1e9) / scale)
    if evidence.real and not evidence.step_bound and share > 0.25:  # Short epochs, short start.
        return share
    return share if start_s > (_SLOW_START_S if share > 0.1 else _LONG_START_S) else 0


def slow_start(evidence: Evidence) -> Iterator[Finding]:
    if share := _start_share(evidence):
        remedy = (
            "Loop with feedline's loader.epochs(n), which loads across the ends of epochs, or set "
            "persistent_workers=True. With seed=, all workers share the first batch."
        )
        if evidence.subject.persistent or not evidence.own_workers:
            remedy = (
                "Move what the sampler's or the stream's __iter__ prepares into __init__, or loop "
                "with workers and feedline's loader.epochs(n), which loads across epochs' ends."
            )
        yield Finding(
            "slow-start",
            "every epoch starts slowly",
            f"Each epoch waits an extra {format_seconds(_start_s(evidence))} for its first batch"
            + (f", which is {share:.0%} of the epoch." if share > 0.01 else "."),
            remedy,
            gain=gain_without(share),
        )


def _receiving_is_heavy(evidence: Evidence) -> bool:
    own = evidence.own
    if own is None or own.batch_objects < _HEAVY_OBJECTS or own.receive_s < _HEAVY_RECEIVE_S:
        return False
    if evidence.real and evidence.preloaded:
        lost_s = evidence.real.batch_s - evidence.preloaded.batch_s
        return not evidence.step_bound and own.receive_s > lost_s / 4
    return own.receive_s > own.timing.steady_s / 4


def heavy_batches(evidence: Evidence) -> Iterator[Finding]:
    if (own := evidence.own) and _receiving_is_heavy(evidence):
        batch_s = evidence.real.batch_s if evidence.real else own.timing.steady_s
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
    real, preloaded, survey = evidence.real, evidence.preloaded, evidence.survey
    if not (real and preloaded and evidence.own_workers) or evidence.step_bound:
        return
    if evidence.own_workers + torch.get_num_threads() <= cores_per_rank():
        return
    slowdown_s = real.step_s - preloaded.step_s
    computing_s = survey.batch_s * (1 - survey.blocked)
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
    own, real = evidence.own, evidence.real
    none = evidence.trials.get(Setting(evidence.subject.setting.library, 0))
    if own is None or none is None or not own.workers or evidence.step_bound:
        return
    if _start_share(evidence) or _receiving_is_heavy(evidence):
        return  # Those name the cause.
    cost_s, alone_s = real.wait_s if real else evidence.alone_s(own), evidence.alone_s(none)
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


def better_setting(evidence: Evidence) -> Iterator[Finding]:
    own, setting = evidence.own, evidence.suggestion
    trial = setting and evidence.trials.get(setting)
    gain = setting and evidence.gain(setting)
    if not (own and trial and gain and setting) or trial.workers <= own.workers:
        return
    costly = evidence.survey.batch_s > _COSTLY_BATCH_S
    if gain > NOTICEABLE if evidence.real else gain > _CLEARLY and costly:
        yield Finding(
            "too-few-workers",
            "there are too few workers",
            f"Loading alone gives {format_rate(own.samples_per_second)} samples/s with "
            f"{counted(own.workers, 'worker')}, and {format_rate(trial.samples_per_second)} with "
            f"{trial.workers}.",
            f"Use {setting.library}'s loader with num_workers={json.dumps(setting.workers)}.",
            gain=gain,
        )


def unexplained_wait(evidence: Evidence) -> Iterator[Finding]:
    """For a loop that loading slows, when no rule has named a cause."""
    survey = evidence.survey
    if evidence.real is None or evidence.ceiling is None or evidence.step_bound:
        return
    # Cheap samples cannot be why the loop was slower. That is the machine's noise.
    if survey.batch_s > evidence.real.batch_s * (1 - 1 / NOTICEABLE) / 2:
        yield Finding(
            "costly-samples",
            "loading cannot keep up with the step",
            f"A sample takes {format_seconds(survey.mean_s)}, and no single fault explains it.",
            "Make the hottest lines cheaper, keep their fixed part with feedline.Cached, or work "
            "on whole batches, in a batch_transform or on the GPU.",
            survey.hot_lines[0].place if survey.hot_lines else None,
            evidence.ceiling,
        )


RULES = (
    step_is_the_limit,
    slow_start,
    heavy_batches,
    competing_for_cores,
    workers_cost_more,
    better_setting,
)
