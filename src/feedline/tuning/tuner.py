"""`num_workers="auto"`: from what the last interval measured to a decision and its reason."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

_HEADROOM = 1.25
_WAITING = 0.02
_BLOCKED = 0.3
_LARGEST_GROWTH = 16
_WORTHWHILE_GAIN = 1.05
_DEEPEST = 8
_FIRST_RETRY_S = 10.0


@dataclass(frozen=True)
class Measurement:
    """One interval, with all workers started."""

    now: float
    seconds: float
    #: The time that the loop was blocked, waiting for workers.
    waited_s: float
    delivered: int
    loaded: float
    #: The workers' time on the loaded batches, without their waiting for a core.
    busy_s: float
    cpu_s: float
    #: Their waiting for a core.
    runnable_s: float = 0


@dataclass(frozen=True)
class Limits:
    cores: int
    #: The most workers that memory and descriptors allow.
    workers: int


@dataclass(frozen=True)
class Tuning:
    workers: int
    #: Multiplies the number of batches in flight.
    depth: int = 1
    reason: str = "a first guess, from the number of cores"
    #: After adding workers: how many there were, and the batches a second that they loaded.
    trial: tuple[int, float] | None = None
    #: After a failed trial: the count to stay at, until when, and the next such pause.
    ceiling: int = 0
    ceiling_until: float = -math.inf
    retry_s: float = _FIRST_RETRY_S


def decide(state: Tuning, seen: Measurement, limits: Limits) -> Tuning:
    workers = state.workers
    rate = seen.loaded / seen.seconds
    waiting = seen.waited_s / seen.seconds
    if workers > limits.workers:
        reason = f"memory has room for {limits.workers} workers"
        return replace(state, workers=limits.workers, trial=None, reason=reason)
    if state.trial is not None:
        before, rate_before = state.trial
        if rate < rate_before * _WORTHWHILE_GAIN:
            return replace(
                state,
                workers=before,
                trial=None,
                ceiling=before,
                ceiling_until=seen.now + state.retry_s,
                retry_s=2 * state.retry_s,
                reason=f"{workers} workers were no faster than {before}: "
                f"{rate:.3g} batches a second against {rate_before:.3g}",
            )
        state = replace(state, trial=None)

    load_s = seen.busy_s / seen.loaded
    step_s = (seen.seconds - seen.waited_s) / seen.delivered if seen.delivered else 0
    needed = math.ceil(_HEADROOM * load_s / step_s) if step_s > 0 else limits.workers
    computing = min(1, max(seen.cpu_s / max(seen.busy_s, 1e-9), 1e-3))
    blocked = 1 - computing > _BLOCKED
    useful = int(limits.cores / computing) if blocked else limits.cores
    most = min(useful, limits.workers, state.ceiling if seen.now < state.ceiling_until else useful)
    costs = f"a batch takes {load_s * 1e3:.3g} ms to load and {step_s * 1e3:.3g} ms to use"

    if waiting > _WAITING and (more := min(needed, most, workers * _LARGEST_GROWTH)) > workers:
        why = f", and workers are blocked {1 - computing:.0%} of the time" if blocked else ""
        reason = f"the loop waits {waiting:.0%} of the time: {costs}{why}"
        return replace(state, workers=more, trial=(workers, rate), reason=reason)
    if workers > 2 * useful:
        return replace(state, workers=useful, reason=f"workers compete for {limits.cores} cores")
    if waiting <= _WAITING and needed < workers:
        return replace(state, workers=max(1, needed), reason=f"fewer keep up: {costs}")
    idle = seen.busy_s + seen.runnable_s < 0.7 * min(workers, useful) * seen.seconds
    if waiting > 5 * _WAITING and idle and seen.delivered and state.depth < _DEEPEST:
        reason = f"prefetching deeper, as the loop waits {waiting:.0%} of the time and workers idle"
        return replace(state, depth=2 * state.depth, reason=reason)
    return state
