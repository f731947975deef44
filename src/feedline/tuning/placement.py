"""Whether "auto" reads a source that runs no user code in the training process, or on workers."""

from __future__ import annotations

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
