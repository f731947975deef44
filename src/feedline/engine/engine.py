"""Everything that a loader does beyond holding its arguments. It can drive torch's loaders too."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Mapping
from typing import Any

from feedline.devices.stages import check_device
from feedline.engine.assembly import assemble_session, without_impossible_workers
from feedline.engine.epoch import Epoch
from feedline.engine.resources import Resources
from feedline.engine.session import Session
from feedline.options import Config
from feedline.plan import carried, checkpoint, planner, samplers, user_state
from feedline.plan.agreement import Agreement
from feedline.plan.bookkeeper import Bookkeeper
from feedline.plan.mode import Mode, mode_of
from feedline.plan.progress import Cursor, Progress, Start
from feedline.plan.reader import report_restart
from feedline.plan.seeds import Seeds
from feedline.plan.set_epoch.caller import SetEpochCaller
from feedline.randomness.generators import Generators, global_handles
from feedline.stats import Stats


class Engine:
    """One loader's progress, and the means to run its epochs.

    Frameworks' adapters reach it only through a `Driver`.
    """

    def __init__(self, progress: Progress | None = None) -> None:
        self.progress = progress or Progress()
        self._own_resources = Resources()
        self._agreement: Agreement | None = None
        self._caller: SetEpochCaller | None = None
        #: An epoch that `_look_past_the_state` has begun to read, for the iterator at that start.
        self._begun: tuple[Epoch, Start] | None = None
        #: Stops the latest `epochs()`.
        self._stop_epochs: weakref.finalize[Any, Any] | None = None

    def __reduce__(self) -> Any:
        return Engine, (self.progress,)

    @property
    def stats(self) -> Stats:
        return self._resources.stats

    @property
    def epoch(self) -> int:
        return self.progress.epoch

    def set_epoch(self, epoch: int) -> None:
        self.progress.set_epoch(epoch)

    def state_dict(self, config: Config) -> dict[str, Any]:
        if config.needs_torch_iterator:
            return {}
        mode, caller = self._mode(config), self._caller_for(config)
        return checkpoint.save(config, mode, self.progress, caller)

    def load_state_dict(self, config: Config, state: Mapping[str, Any]) -> None:
        if config.needs_torch_iterator and not state:
            return
        start = checkpoint.load(config, state)
        self.stop_epochs()
        self._resources.close_sessions()  # Their workers have the dataset as it was.
        if start.saved["seed"] is not None or not config.options.ask_for_seeded_mode:
            self.seeds.load(start.saved)
        self.progress.load(start)
        caller = self._caller_for(config)
        # Datasets come last. A framework's copy of the loader may have saved one more sampler.
        caller.load(start.saved.get("set_epoch", ())[-len(caller.targets) :])
        with caller.loading():
            carried.restore(config, self._mode(config), start.saved.get("carried", {}))
        # This can fail before `init_process_group`, for one. `iter()` then tries again.
        with contextlib.suppress(Exception):
            self._look_past_the_state(config)

    @property
    def next_start(self) -> Start:
        return self.progress.next_start()

    def skip(self, config: Config, batches: int) -> None:
        """Have the next `iter()` of a map dataset begin after so many of its epoch's batches."""
        position = batches * planner.batching_of(config).step
        self.progress.go_to(Start(self.epoch, {"position": position}))

    @property
    def seeds(self) -> Seeds:
        return self.progress.seeds

    def counts_epochs(self, config: Config) -> bool:
        return self._mode(config).counts_epochs

    def close(self) -> None:
        self.stop_epochs()
        self._resources.close()

    @property
    def _resources(self) -> Resources:
        if self._own_resources.pid != os.getpid():
            self._own_resources, self._begun = Resources(), None
        return self._own_resources

    def _mode(self, config: Config) -> Mode:
        return mode_of(config, self.seeds, self._resources.search_cache)

    def _caller_for(self, config: Config) -> SetEpochCaller:
        self._caller = SetEpochCaller(config, self._caller)
        return self._caller

    def check(self, config: Config) -> None:
        """Refuse options that this loader cannot honour."""
        options = config.options
        if config.needs_torch_iterator:
            options.check_torch_iterator()
            return
        check_device(options)
        if options.cluster and not config.workers:
            raise ValueError(f'cluster={options.cluster!r} needs num_workers above 0, or "auto"')
        if config.is_stream:
            options.check_stream()
        elif options.shard and (sharding := samplers.existing_sharding(config.sampler)):
            raise ValueError(
                f"shard={options.shard!r} would shard twice, since {sharding[0]} already splits "
                "the data by rank. Drop shard=, or that sampler (in Lightning, pass "
                "use_distributed_sampler=False)."
            )
        if self._caller is None:
            self._caller_for(config)  # It notes the epochs now, to detect the user's later calls.

    def open_next(self, config: Config, session: Session | None = None) -> Epoch:
        """For `iter()`. `session` is that of persistent workers, if they are running."""
        self._look_past_the_state(config)
        epoch = self.open(config, self.progress.next_start(), session)
        self.progress.begin(epoch.cursor)
        return epoch

    def first_of_epochs(self, config: Config, stop: weakref.finalize[Any, Any]) -> Start:
        """Where `epochs()` begins. An earlier one ends here, and `stop` will end this one."""
        self.stop_epochs()
        self._stop_epochs = stop
        self.progress.forget_peeks()
        self._look_past_the_state(config)
        return self.progress.next_start(redraws=False)

    def stop_epochs(self) -> None:
        if self._stop_epochs is not None:
            self._stop_epochs()

    def open(
        self, config: Config, start: Start, session: Session | None, for_epochs: bool = False
    ) -> Epoch:
        """Begin an epoch, with the calls to the sampler and the draws in torch's order.

        `for_epochs` is for `epochs()`, which keeps its workers and calls `set_epoch` in any mode.
        """
        if (begun := self._take_begun(start)) is not None:
            begun.cursor.set_resumable(for_epochs)
            return begun
        self.check(config)
        config = without_impossible_workers(config)
        progress, mode, caller = self.progress, self._mode(config), self._caller_for(config)
        agreement = self._agreement_for(config)
        mode.settle_seed(agreement)
        # The users' objects as they are now, for a state and for undoing a peek.
        before = carried.capture(config, mode, progress.latest)
        if for_epochs or mode.counts_epochs:
            caller.call_targets(start, mode.set_epoch_seeds(caller.needs_seeds), for_epochs, self)
        start = _unless_order_has_changed(start, caller)
        progress.set_sampler_pass((start.random_epoch, 0))
        order = planner.plan_order(config, mode, start, caller)
        with caller.loading():
            order.begin()
            keeps_workers = config.workers > 0 and (for_epochs or config.persistent)
            cursor = Cursor(start, order, before, for_epochs, keeps_workers)
            if session is None or not session.can_serve_again:
                if session is not None:
                    session.close()
                session = assemble_session(config, mode, cursor, caller, self._resources)
            details = mode.saved(session.recipe.seeder) | {
                "set_epoch": caller.saved(mid_epoch=True),
                "carried": carried.for_mid_epoch(config, before),
            }
            cursor.describe_epoch(details)
            bookkeeper = Bookkeeper(config, mode, progress, cursor, caller, agreement)
            return Epoch(cursor, session, bookkeeper)

    def _agreement_for(self, config: Config) -> Agreement:
        name = "/".join(map(str, checkpoint.identity(config).values()))
        if self._agreement is None or self._agreement.name != name:
            self._agreement = Agreement(name)
        return self._agreement

    def _look_past_the_state(self, config: Config) -> None:
        """A sampler or stream of unknown length may have been saved on its last batch.

        Look for one more, and start the next epoch if there is none, so that no epoch is empty.
        """
        start = self.progress.next_start(redraws=False)
        if not start.saved.get("maybe_finished") or self.progress.fixed is not None:
            return
        start = start._replace(saved={**start.saved, "maybe_finished": False})
        iterable = config.iterable
        if isinstance(iterable, Iterator) and not user_state.is_stateful(iterable):
            self.progress.go_to(start)  # Looking would use it up.
            return
        epoch = Generators(global_handles()).preserving(lambda: self._read_one(config, start))
        self.progress.go_to(start)
        if epoch.cursor.order.has_restarted and config.is_stream:
            # It did not repeat itself, so reading may have used samples up, as with a queue.
            self._begun = epoch, start
            return
        epoch.cursor.order.close()
        epoch.session.close()
        if epoch.cursor.is_finished:
            self.progress.end_with(epoch.cursor)

    def _read_one(self, config: Config, start: Start) -> Epoch:
        if not config.is_stream:  # A sampler's keys alone tell, so nothing is loaded for it.
            config = config._replace(workers=0, timeout_s=0)
        epoch = self.open(config, start, None)
        order, caller = epoch.cursor.order, epoch.bookkeeper.caller
        try:
            with caller.loading():
                if config.is_stream:
                    epoch.fill(may_defer=False)
                else:
                    order.take(len(order.skipped) + 1)
        except BaseException:
            epoch.session.close()
            raise
        finally:
            caller.end()
        return epoch

    def _take_begun(self, start: Start) -> Epoch | None:
        (epoch, its_start), self._begun = self._begun or (None, None), None
        if epoch is not None and (its_start is not start or epoch.session.is_closed):
            epoch.session.close()
            return None
        return epoch


def _unless_order_has_changed(start: Start, caller: SetEpochCaller) -> Start:
    """A saved place is given up if `set_epoch` has made another order than it did then."""
    if start.is_mid_epoch and (changed := caller.changed_since(start.saved)) is not None:
        report_restart(changed, start.may_restart)
        return Start(start.epoch)
    return start
