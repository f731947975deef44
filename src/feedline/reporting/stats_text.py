"""A loader's stats in words: the printed summary, and the change to try."""

from __future__ import annotations

from typing import TYPE_CHECKING

from feedline.reporting.display import counted, format_rate, format_seconds, printable
from feedline.reporting.sizes import format_bytes
from feedline.tuning.monitor import cores_per_rank

if TYPE_CHECKING:
    from feedline.stats import Stats

_SLOWEST_SHOWN = 3
_DECISIONS_SHOWN = 3
# Reading a batch faster than this costs less than a message to a worker and back.
_CHEAP_BATCH_S = 200e-6
_CHEAPER = (
    "make samples cheaper (Feedline's datasets read faster; cache=True keeps pictures, and "
    "feedline.Cached any part that is not random)"
)
_DOCTOR = "`feedline doctor` shows where the time goes"


def change_to_try(stats: Stats) -> str:
    """For a loop that waits."""
    cost, workers, cores = stats.cost, stats.workers, cores_per_rank()
    batch_s = (cost.fetch_s + cost.collate_s) / cost.batches if cost.batches else 0
    if cost.batches and batch_s < _CHEAP_BATCH_S:
        cheap = f"a batch takes only {format_seconds(batch_s)} to load"
        return f"try {'num_workers=0' if workers and not stats.auto else 'larger batches'}: {cheap}"
    more = 'num_workers="auto"'
    if not workers and not stats.auto:
        return f"try {more}: batches load in the training process, while the step stands still"
    if stats.start_s > stats.wait_s / 2 and stats.epochs > 1:
        return "try loader.epochs(n): most of the wait is for each epoch's first batch"
    if cost.transfer_s > cost.busy_s / 2:
        return "return a few arrays in place of many objects: workers mostly pickle batches"
    if cost.collate_s > cost.busy_s / 2:
        return f"make collate_fn cheaper: it takes {cost.collate_s / cost.busy_s:.0%} of loading"
    blocked = 1 - (cost.cpu_s + cost.runnable_s) / cost.busy_s if workers and cost.busy_s else 0
    if stats.auto:
        if workers and (stats.worker_use or 0) < 0.5:
            return f"try loader.epochs(n): the workers are mostly idle; {_DOCTOR}"
        slow = "storage" if blocked > 0.5 else "the work on each sample"
        return f"{_CHEAPER}: the workers are tuned, and {slow} is the limit; {_DOCTOR}"
    if (stats.worker_use or 0) < 0.5:
        return f"try {more}: workers idle while the loop waits, as with uneven batches; {_DOCTOR}"
    if blocked > 0.5:
        return f"try {more} or {4 * workers}: workers wait for storage {blocked:.0%} of their time"
    if workers < cores:
        return f"try {more} or {cores}: loading keeps {workers} of {cores} cores busy"
    return f"{_CHEAPER}: workers fill every core; {_DOCTOR}"


def summary(stats: Stats) -> str:
    workers = counted(stats.workers, "worker") + (" (auto)" if stats.auto else "")
    heading = f"Feedline loader: {stats.mode} mode, {workers}"
    if not stats.batches:
        return f"{heading}, no batch yet"
    cost = stats.cost
    rows = [("waiting", f"{stats.wait_fraction:.0%} of {format_seconds(stats.loop_s)}")]
    if (idle := stats.gpu_idle_fraction) is not None:
        rows.append(("GPU idle", f"{idle:.0%} of that time, for lack of a batch"))
    rate = f"{format_rate(stats.samples_per_second)} samples/s"
    rows.append(("delivered", f"{counted(stats.batches, 'batch', 'batches')}, {rate}"))
    if stats.first_batch_s is not None:
        rows.append(("first batch", format_seconds(stats.first_batch_s)))
    stages = {"fetch": cost.fetch_s, "collate": cost.collate_s, "transfer": cost.transfer_s}
    rows.append(("loading", ", ".join(f"{k} {format_seconds(v)}" for k, v in stages.items())))
    if (use := stats.worker_use) is not None:
        rows.append(("worker use", f"{use:.0%}"))
        rows.append(("in flight", f"{format_bytes(stats.peak_bytes_in_flight)} at most"))
    if slowest := stats.slowest[:_SLOWEST_SHOWN]:
        named = [f"index {index} ({format_seconds(seconds)})" for index, seconds in slowest]
        rows.append(("slowest", ", ".join(named)))
    if skipped := stats.skipped:
        rows.append(("skipped", counted(len(skipped), "sample")))
    if stats.worker_deaths:
        rows.append(("replaced", counted(stats.worker_deaths, "dead worker")))
    for decision in list(stats.decisions)[-_DECISIONS_SHOWN:]:
        rows.append(("tuner", f"{counted(decision.workers, 'worker')}: {decision.reason}"))
    return "\n".join([heading, *(f"  {name:<13}{printable(text)}" for name, text in rows)])
