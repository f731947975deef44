"""Whether "auto" reads a source that runs no user code in the training process, or on workers."""

from __future__ import annotations

from feedline.batch.result import Cost

_IN_PROCESS_TRIAL_S = 0.02
_WORKERS_TRIAL_S = 0.5
_FEWEST_BATCHES = 3
# The wait for batches that are half loaded counts, and they do not. So they must be few among many.
_FEWEST_BATCHES_IN_MID_EPOCH = 16
# Reading a batch for longer than this can be worth a message to a worker and back.
_WORTH_A_MESSAGE_S = 500e-6
# Starting and ending workers costs about half of this.
_WORTH_STARTING_S = 0.2


class Placement:
    """One for each loader. Its methods return the reason when they change `on_workers`."""

    def __init__(self) -> None:
        self.on_workers = False
        self._in_process_s = 0.0
        #: The cost of a batch at which workers were last tried in vain.
        self._lost_at_s = 0.0

    def note_in_process(self, batch_s: float, batches_left: float) -> str | None:
        self._in_process_s = batch_s
        self.on_workers = (
            batch_s > max(_WORTH_A_MESSAGE_S, 2 * self._lost_at_s)
            and batch_s * batches_left > _WORTH_STARTING_S
        )
        reason = f"reading a batch in the training process takes {batch_s * 1e3:.3g} ms"
        return reason if self.on_workers else None

    def note_on_workers(self, waited_s: float, load_s: float) -> str | None:
        """Both are for one batch: the loop's wait, and a worker's time."""
        in_process_s = min(self._in_process_s, load_s)  # The page cache may have warmed up.
        self.on_workers = in_process_s > _WORTH_A_MESSAGE_S and waited_s < 0.9 * in_process_s
        if self.on_workers:
            return None
        self._lost_at_s = in_process_s
        return (
            f"with workers the loop waits {waited_s * 1e3:.3g} ms a batch, and reading one itself "
            f"takes {in_process_s * 1e3:.3g} ms"
        )


class Trial:
    """Measures one session's loading for a `Placement`. `cost` is the loader's running total."""

    def __init__(self, placement: Placement, cost: Cost) -> None:
        self._placement, self._cost = placement, cost
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._has_come_back = False
        self._restart()

    @property
    def wants_workers(self) -> bool:
        return self._placement.on_workers

    def _restart(self) -> None:
        self._batches, self._load_s = self._cost.batches, self._cost.fetch_s + self._cost.collate_s
        self._waited_s = 0.0

    def record_wait(self, seconds: float) -> None:
        self._waited_s += seconds

    def _measured(self) -> tuple[float, float]:
        """The batches loaded since `_restart`, and the seconds that they took."""
        cost = self._cost
        return cost.batches - self._batches, cost.fetch_s + cost.collate_s - self._load_s

    def judge_in_process(self, batches_left: float) -> str | None:
        """The reason to go to workers, if there is one."""
        batches, seconds = self._measured()
        if seconds < _IN_PROCESS_TRIAL_S or batches < _FEWEST_BATCHES or self._has_come_back:
            return None
        self._restart()
        return self._placement.note_in_process(seconds / batches, batches_left)

    def judge_workers(self, at_the_end: bool) -> str | None:
        """The reason to come back, if there is one."""
        (batches, seconds), waited_s = self._measured(), self._waited_s
        enough_s = _IN_PROCESS_TRIAL_S if at_the_end else _WORKERS_TRIAL_S
        fewest = _FEWEST_BATCHES if at_the_end else _FEWEST_BATCHES_IN_MID_EPOCH
        if waited_s <= enough_s or batches < fewest or not self._placement.on_workers:
            return None
        self._restart()
        reason = self._placement.note_on_workers(waited_s / batches, seconds / batches)
        self._has_come_back = reason is not None
        return reason
