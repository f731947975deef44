"""The change to try when a loop waits for data, judged from what loading cost."""

from __future__ import annotations

from feedline.batch.result import Cost
from feedline.reporting.display import format_seconds
from feedline.system.ranks import cores_per_rank

# Reading a batch faster than this costs less than a message to a worker and back.
_CHEAP_BATCH_S = 200e-6
_CHEAPER = (
    "make samples cheaper (Feedline's datasets read faster; cache=True keeps pictures, and "
    "feedline.Cached any part that is not random)"
)
_DOCTOR = "`feedline doctor` shows where the time goes"


def change_to_try(
    cost: Cost, *, workers: int, auto: bool, worker_use: float, slow_starts: bool
) -> str:
    """`slow_starts` says that most of the wait was for the first batches of epochs."""
    cores = cores_per_rank()
    batch_s = (cost.fetch_s + cost.collate_s) / cost.batches if cost.batches else 0
    if cost.batches and batch_s < _CHEAP_BATCH_S:
        cheap = f"a batch takes only {format_seconds(batch_s)} to load"
        return f"try {'num_workers=0' if workers and not auto else 'larger batches'}: {cheap}"
    more = 'num_workers="auto"'
    if not workers and not auto:
        return f"try {more}: batches load in the training process, while the step stands still"
    if slow_starts:
        return "try loader.epochs(n): most of the wait is for each epoch's first batch"
    if cost.transfer_s > cost.busy_s / 2:
        return "return a few arrays in place of many objects: workers mostly pickle batches"
    if cost.collate_s > cost.busy_s / 2:
        return f"make collate_fn cheaper: it takes {cost.collate_s / cost.busy_s:.0%} of loading"
    blocked = 1 - (cost.cpu_s + cost.runnable_s) / cost.busy_s if workers and cost.busy_s else 0
    if auto:
        if workers and worker_use < 0.5:
            return f"try loader.epochs(n): the workers are mostly idle; {_DOCTOR}"
        slow = "storage" if blocked > 0.5 else "the work on each sample"
        return f"{_CHEAPER}: the workers are tuned, and {slow} is the limit; {_DOCTOR}"
    if worker_use < 0.5:
        return f"try {more}: workers idle while the loop waits, as with uneven batches; {_DOCTOR}"
    if blocked > 0.5:
        return f"try {more} or {4 * workers}: workers wait for storage {blocked:.0%} of their time"
    if workers < cores:
        return f"try {more} or {cores}: loading keeps {workers} of {cores} cores busy"
    return f"{_CHEAPER}: workers fill every core; {_DOCTOR}"
