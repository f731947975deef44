"""All that must be noted, checked or put back while one iterator runs."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from feedline.options import Config
from feedline.plan import carried, samplers
from feedline.plan.agreement import Agreement
from feedline.plan.mode import Mode
from feedline.plan.progress import Cursor, Progress
from feedline.plan.reader import report_restart
from feedline.plan.set_epoch.caller import SetEpochCaller

# The ranks compare their epochs after 1, 16, 256... batches, since each time has a price.
_CHECK_GROWTH = 16


class Bookkeeper:
    """Enters one epoch in the loader's `Progress`, and undoes what a peek or a `break` has read.

    The iterator calls `check_in` before a batch whenever `next_check` batches have been
    delivered, or another iterator has delivered in between.
    """

    def __init__(
        self,
        config: Config,
        mode: Mode,
        progress: Progress,
        cursor: Cursor,
        caller: SetEpochCaller,
        agreement: Agreement,
    ) -> None:
        self._config, self._mode, self._agreement = config, mode, agreement
        self.progress, self.cursor, self.caller = progress, cursor, caller
        self.next_check, self._has_reported = 1, False

    def check_in(self, at_the_end: bool = False) -> None:
        """Count the epoch, unless it may yet be a peek, and compare it with the other ranks'."""
        cursor = self.cursor
        if not (cursor.delivered or cursor.is_resumable or at_the_end):
            return
        if not cursor.is_counted:
            self.caller.count()
        self.progress.count(cursor)
        if cursor.delivered >= self.next_check:
            batches, self.next_check = self.next_check, self.next_check * _CHECK_GROWTH
            if self._mode.counts_epochs and (claim := self._claim()):
                self._agreement.check(claim, batches)

    @property
    def is_superseded(self) -> bool:
        """Whether the iterator must begin again, at the loader's present place.

        That is so if a state was loaded before its first batch. It is also so if it was taken for
        a peek, and would now give the same batches as the iterator that took its epoch.
        """
        cursor, other = self.cursor, self.cursor.overtaken_by
        is_duplicate = other is not None and not (other.is_left or other.is_finished)
        is_duplicate = is_duplicate and self._mode.counts_epochs
        return not (cursor.is_counted or cursor.is_left) and (cursor.is_outdated or is_duplicate)

    @property
    def is_watching(self) -> bool:
        """Whether we have called `set_epoch` for this epoch, so that loading needs `watching`."""
        return self.caller.is_watching

    @contextlib.contextmanager
    def watching(self, reads_originals: bool) -> Iterator[None]:
        """Around loading: another loader may have set the same objects to its epoch."""
        self.caller.before_loading(self.progress.fixed, reads_originals)
        with self.caller.loading():
            yield

    def report_restart(self) -> None:
        """Warn, once, if a resumed epoch had to begin again."""
        if self.cursor.order.has_restarted and not self._has_reported:
            self._has_reported = True
            report_restart(self._config.iterable, self.cursor.start.may_restart)

    def _claim(self) -> dict[str, Any] | None:
        """What decides the order that the ranks split, if they split one."""
        config, start, order = self._config, self.cursor.start, self.cursor.order
        chain = samplers.chain(config.sampler)
        if not (config.options.shard or samplers.existing_sharding(config.sampler)):
            return None
        if samplers.is_plain_sequence(chain[-1]) or getattr(chain[-1], "shuffle", True) is False:
            return {"position": order.start}
        target = self.caller.sampler
        if target is not None and target.history.user_calls_it and not config.options.shard:
            return {"position": order.start, "sampler's epoch": self.caller.users_epoch}
        claim = {
            "epoch": start.epoch,
            "position": order.start,
            "count of repeated peeks": start.redraw,
        }
        if config.options.shard:
            return claim | {"seed": self._mode.seed, "first keys": list(order.opening())}
        return claim

    def leave(self, puts_back: bool = True) -> bool:
        """The iterator has ended, or is gone. Returns whether its reading has been undone."""
        cursor, config = self.cursor, self._config
        if cursor.is_left:
            return False
        is_peek = self.progress.leave(cursor)
        self.caller.end()
        cursor.order.close()
        if not puts_back:
            return False
        is_unused = cursor.is_resumable and not cursor.delivered
        undoes = self._mode.undoes_reading_ahead
        if (is_unused or (is_peek and undoes)) and not cursor.start.is_mid_epoch:
            with self.caller.loading():
                carried.restore(config, self._mode, cursor.before)
            return True
        if undoes and self.progress.latest is cursor and not cursor.is_finished:
            # A sampler that goes on from where it was must not skip what was only read ahead.
            with self.caller.loading():
                cursor.order.put_back(cursor.delivered)
        return False
