"""A worker's replies: one for a quick task, and early ones as soon as a task turns out slow."""

from __future__ import annotations

import contextlib
import pickle
import threading
import time
from typing import Any

from feedline.batch.result import Cost, Failure, Raw
from feedline.batch.task import describe
from feedline.fetch.fetcher import STOP, Fetcher, Sink
from feedline.fetch.stream_fetcher import StreamFetcher
from feedline.transport import codec
from feedline.transport.arena import Region, Writer
from feedline.transport.channel import Channel
from feedline.transport.parts import PartWriter
from feedline.workers.messages import PACKED, PART, REPLY, SINGLE, Reply, Request

_LONGEST_HOLD_S = 0.02


class Outbox(Sink):
    """One task's outcomes."""

    def __init__(
        self,
        request: Request,
        region: Region,
        fetcher: Fetcher,
        channel: Channel,
        process_name: str,
    ) -> None:
        super().__init__()
        self._request, self._fetcher, self._channel, self._process_name = (
            request,
            fetcher,
            channel,
            process_name,
        )
        self._writer = Writer(region, exact=request.part is not None)
        self._part = PartWriter(self._writer, *request.part) if request.part else None
        self.allocate = (self._part or self._writer).empty
        self.started = time.perf_counter()
        self._lock = threading.Lock()
        #: How many outcomes there have been, and how many of them have left the list for good.
        self._added = self._sent = 0
        self._encoding_s = 0.0
        self._inline_bytes = 0
        #: Those of the outcomes that are failures.
        self.tracebacks: list[str] = []

    def add(self, outcome: Any) -> bool:
        if type(outcome) is not Raw:
            # At once: the user's code may fill the same buffer again for the next batch.
            start = time.perf_counter()
            outcome = self._encode(outcome, self._added)
            self._encoding_s += time.perf_counter() - start
        self.outcomes.append(outcome)
        self._added += 1
        return not self._fetcher.cells[STOP]

    def _encode(self, outcome: Any, number: int) -> tuple[int, codec.Encoded]:
        if type(outcome) is Failure:
            self.tracebacks.append(outcome.detached(self._process_name).trace)
        try:
            if type(outcome) is not Raw:
                return SINGLE, self._pickle(outcome)
            if self._part:
                return PART, self._pickle(self._part.part(outcome.batch))
            return PACKED, self._pickle(codec.pack([outcome.batch]))
        except Exception as error:
            keys = self._request.task.keys[number]
            stream = isinstance(self._fetcher, StreamFetcher)
            batch = "a batch of the stream" if stream else f"the batch of indices {describe(keys)}"
            failure = Failure(error, f"pickling {batch}").detached(self._process_name)
            return SINGLE, self._pickle(failure)

    def _pickle(self, value: Any) -> codec.Encoded:
        if self._part:  # Other workers write to the same segment.
            return codec.dumps(value), []
        return codec.encode(value, self._writer)

    def _take_items(self, count: int) -> list[tuple[int, Any]]:
        outcomes, first = self.outcomes[:count], self._sent
        del self.outcomes[:count]
        self._sent += count
        items = None
        if count > 1 and all(type(outcome) is Raw for outcome in outcomes):
            try:
                packed = codec.pack([outcome.batch for outcome in outcomes])
                items = [(PACKED, self._pickle(packed))]
            except (pickle.PicklingError, TypeError, AttributeError):
                pass  # One by one, the error finds its batch.
        items = items or [
            self._encode(outcome, number) if type(outcome) is Raw else outcome
            for number, outcome in enumerate(outcomes, first)
        ]
        self._inline_bytes += sum(
            len(pickled) for _, (pickled, _) in items if type(pickled) is bytes
        )
        return items

    def send_early(self) -> None:
        with self._lock:
            count = len(self.outcomes)
            if 0 < count < len(self._request.task.numbers) - self._sent:
                items = self._take_items(count)
                reply = Reply(self._request.number, count, items, self._writer.used, [])
                self._channel.post((REPLY, reply))

    def send_last(self, cost: Cost) -> bool:
        """Returns whether the segment can be used again."""
        with self._lock:
            start = time.perf_counter()
            count = len(self.outcomes)
            items = self._take_items(count)
            end = time.perf_counter()
            cost.transfer_s += self._encoding_s + end - start
            cost.bytes = self._writer.used + self._inline_bytes
            if self._request.part:
                rows, batch_size = self._request.part
                cost.batches = (rows.stop - rows.start) / batch_size
                cost.bytes = int(cost.bytes * cost.batches)
            notes = self._fetcher.take_notes()
            reusable = self._writer.finish()
            used, span = self._writer.used, (self.started, end)
            reply = Reply(self._request.number, count, items, used, notes, cost, span, reusable)
            has_users_objects = cost.skipped or notes
            self._channel.send((codec.dumps if has_users_objects else pickle.dumps)((REPLY, reply)))
            return reusable


class EarlySender:
    """A thread that sends finished batches while a later one of the same task takes long."""

    def __init__(self) -> None:
        self._outbox: Outbox | None = None
        self._awake = threading.Event()
        self._thread = threading.Thread(
            target=self._watch, name="feedline-early-replies", daemon=True
        )

    def watch(self, outbox: Outbox | None) -> None:
        self._outbox = outbox
        if outbox is None:
            self._awake.clear()
            return
        self._awake.set()
        if self._thread.ident is None:
            with contextlib.suppress(RuntimeError):  # With no room for a thread, replies are late.
                self._thread.start()

    def _watch(self) -> None:
        while self._awake.wait():
            time.sleep(_LONGEST_HOLD_S)
            if (outbox := self._outbox) and time.perf_counter() - outbox.started > _LONGEST_HOLD_S:
                outbox.send_early()
            del outbox
