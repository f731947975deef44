"""A stream's order: its replicas, one in each worker, take turns."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from feedline.batch.task import Task
from feedline.plan.orders import Batching, Order
from feedline.plan.reader import Mark
from feedline.randomness.draws import Draws, checksums_of_globals

_RECORDS = ("draws", "later_draws", "on_copies")
#: In a replica's mark, stands for the origin that it has sent before.
SAME_ORIGIN = {"same": True}


class End:
    """The outcome of asking an exhausted replica. The class itself is the value."""


class Place(NamedTuple):
    """Where a replica is. It is the key of the replica's first task in an epoch."""

    mark: Mark = Mark()
    #: What its generators have recorded.
    draws: Mapping[str, Any] = {}


class ReplicaStatus(NamedTuple):
    """What a replica sends with each outcome."""

    mark: Mark | None = None
    #: None unless they have changed.
    draws: Mapping[str, Any] | None = None
    #: How many samples it has read in this epoch, and the fingerprints of the first ones.
    samples: int = 0
    fingerprints: tuple[int, ...] = ()
    #: Whether it may have taken a share, and whether it has drawn from the global generators.
    may_split: bool = True
    drew: bool = False
    #: Whether its replay failed, so that it began again.
    restarted: bool = False
    #: At its end: the stream's own states.
    own_states: list[Any] | None = None


class StreamOrder(Order):
    """The places of a stream's replicas, and whose turn it is.

    A task asks one replica for one batch. Its position is that replica's number. Its key is the
    `Place` to begin at in the replica's first task, and None afterwards.
    """

    def __init__(self, batching: Batching, replicas: int) -> None:
        super().__init__(batching, Draws())
        self._places = [Place()] * replicas
        self._unstarted = set(range(replicas))
        #: Who delivers first.
        self.turn = 0
        #: Why all replicas but the first are set aside as its repeats, or None.
        self.repeats: str | None = None
        self._has_more = self._has_restarted = False
        self._status: Callable[[], ReplicaStatus] | None = None

    def seek(self, state: Mapping[str, Any]) -> None:
        super().seek(state)
        self.turn, self.repeats = state.get("turn", 0), state.get("repeats")
        for replica, saved in enumerate(state.get("replicas", ())):
            draws = {name: saved[name] for name in _RECORDS if name in saved}
            draws |= {"read_ahead_to": saved["items"], "checksums": state.get("checksums", ())}
            self._places[replica] = Place(Mark.loaded(saved), draws)

    def take_from(self, replica: int) -> Task:
        key = self._places[replica] if replica in self._unstarted else None
        self._unstarted.discard(replica)
        return self._task([key], [replica], 1, None)

    @property
    def is_exhausted(self) -> bool:
        return self.total is not None

    def delivered(self, replica: int, status: ReplicaStatus, has_more: bool) -> None:
        mark, draws = self._places[replica]
        new = status.mark or mark
        new = new._replace(origin=mark.origin) if "same" in (new.origin or ()) else new
        self._places[replica] = Place(new, status.draws or draws)
        self.turn, self._has_more = (replica + 1) % len(self._places), has_more

    def follow(self, status: Callable[[], ReplicaStatus]) -> None:
        """For a replica in this process, which can be asked for its place at any time."""
        self._status = status

    def close(self) -> None:
        if self._status is not None:
            self.delivered(0, self._status(), has_more=False)
        self._status = None

    def restarted(self) -> None:
        self._has_restarted = True

    @property
    def has_restarted(self) -> bool:
        return self._has_restarted or (self._status is not None and self._status().restarted)

    def set_aside(self, reason: str | None) -> None:
        self.repeats = reason

    def end(self, delivered: int) -> None:
        self.total = delivered

    def state(self, done: int) -> dict[str, Any]:
        if self._status is not None:
            self.delivered(0, self._status(), has_more=False)
        replicas = [
            mark.saved() | {name: draws[name] for name in _RECORDS if name in draws}
            for mark, draws in self._places
        ]
        return {
            "position": self.start + done,
            "replicas": replicas,
            "turn": self.turn,
            "repeats": self.repeats,
            "checksums": "draws" in replicas[0] and checksums_of_globals(),
            "maybe_finished": not self._has_more,
        }
