"""`loader.epochs(n)`: one set of workers that loads each epoch while the one before it ends."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from time import perf_counter

from feedline.engine.engine import Engine
from feedline.engine.epoch import Epoch
from feedline.engine.iterator import CloseOnDrop, EpochIterator
from feedline.options import Config
from feedline.plan.progress import Start
from feedline.reporting.display import logger

_STOPPED = "the loader's workers were stopped; call epochs() again to go on"


class _Relay:
    """The epoch that is being delivered and the next, which is opened as early as it may be."""

    def __init__(self, engine: Engine, config: Config, stop: int) -> None:
        self._engine, self._config, self.stop = engine, config, stop
        self.current: Epoch | None = None
        self._upcoming: Epoch | None = None
        #: Where the next epoch begins, or None if there is none.
        self.start: Start | None = None

    def open_next(self) -> Epoch | None:
        """Open the next epoch. If it is open already, give the workers more of it."""
        if self._upcoming is not None:
            self._upcoming.send()
        elif self.start is not None:
            session = self.current.session if self.current else None
            if self.current is not None:
                self.current.bookkeeper.caller.end()
            self._upcoming = self._engine.open(self._config, self.start, session, for_epochs=True)
            self._engine.progress.open_ahead(self._upcoming.cursor)
        return self._upcoming

    def advance(self) -> Epoch | None:
        """Leave the current epoch, and make the next one current."""
        if self.current is not None:
            if self.start is not None and self.current.session.is_closed:
                raise RuntimeError(_STOPPED)
            self.current.abandon()
            self.current.cursor.set_resumable(False)
            if self._upcoming is None:
                self.current.bookkeeper.leave()
        if (opened := self.open_next()) is None:
            return None
        if self.current is not None:
            self.current.bookkeeper.leave(puts_back=False)
        self.current, self._upcoming, epoch = opened, None, opened.cursor.start.epoch
        self.start = Start(epoch + 1) if epoch + 1 < self.stop else None
        opened.bookkeeper.check_in()
        self._engine.progress.fix(epoch)
        return opened

    def release_loader(self) -> None:
        """The loader may be used in other ways again."""
        self._engine.progress.fix(None)
        self.start = None
        if self._upcoming is not None:
            self._upcoming.bookkeeper.leave()
            self._engine.progress.open_ahead(None)
            if self.current is None:
                self._upcoming.session.close()
            self._upcoming = None

    def close(self) -> None:
        self.release_loader()
        if self.current is not None:
            self.current.bookkeeper.leave()
            self.current.session.close()


class Batches(EpochIterator):
    """One epoch of `epochs()`. Its length is the number of batches that it yields."""

    def __init__(
        self, config: Config, engine: Engine, relay: _Relay, closer: CloseOnDrop, began: float
    ) -> None:
        assert relay.current is not None
        super().__init__(config, engine.stats, relay.current, began)
        self._relay, self._closer = relay, closer

    def _after_filling(self) -> None:
        epoch = self._epoch
        if self._is_last():
            if epoch.dispatch.is_loaded:
                epoch.session.dismiss()
        elif epoch.dispatch.lets_next_epoch_open and self._session.can_serve_again:
            try:
                self._relay.open_next()
            except BaseException:
                self._session.close()
                raise

    def _is_last(self) -> bool:
        return self._relay.start is None

    def __len__(self) -> int:
        config, order = self._config, self._cursor.order
        if order.total is not None:
            return order.total
        if not config.is_stream:
            return super().__len__() - order.start // order.batching.step
        whole, rest = divmod(len(config.dataset), config.batch_size or 1)
        return whole + bool(rest and not config.drop_last) - order.start


class Epochs:
    """Yields `(epoch, batches)`. Its workers end when it and all its `Batches` are dropped."""

    def __init__(self, engine: Engine, config: Config, stop: int, on_begin: Callable[[], object]):
        self._engine, self._config, self._on_begin = engine, config, on_begin
        self._is_exhausted = False
        self._relay = relay = _Relay(engine, config, stop)
        self._closer = CloseOnDrop(relay.close)
        start = engine.first_of_epochs(config, self._closer.end)
        self._release = weakref.finalize(self, relay.release_loader)
        if start.epoch < stop:
            relay.start = start
            relay.open_next()
        elif engine.progress.latest is not None:
            message = "Feedline: epochs(%d) yields nothing, because loader.epoch is already %d."
            logger.warning(message, stop, start.epoch)

    def __iter__(self) -> Epochs:
        return self

    def __len__(self) -> int:
        relay = self._relay
        return relay.stop - relay.start.epoch if relay.start else 0

    def __next__(self) -> tuple[int, Batches]:
        began = perf_counter()
        if not self._closer.end.alive:
            if self._is_exhausted:
                raise StopIteration
            raise RuntimeError(_STOPPED)
        if (opened := self._relay.advance()) is None:
            self._is_exhausted = True
            self._closer.end()
            raise StopIteration
        batches = Batches(self._config, self._engine, self._relay, self._closer, began)
        self._on_begin()
        return opened.cursor.start.epoch, batches
