"""The generators that a dataset holds itself, in seeded mode: each is seeded for each sample."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from feedline.randomness.generators import Generators, Handle, handle_of, mix, salted
from feedline.randomness.sample_rng import current
from feedline.randomness.search import Found, Search
from feedline.randomness.traps import TorchDraws, TorchTrap, Trap, trap_for
from feedline.system.interrupts import restoring

T = TypeVar("T")

# Seeding one takes a microsecond. For more than these, watching torch's functions costs less.
_MOST_SEEDED_TORCH_GENERATORS = 32
_WORKER_NAMES = frozenset(("get_worker_info", "getpid"))


@dataclass(eq=False)
class _Own:
    found: Found
    handle: Handle
    #: None to seed it by its turn among the generators that the sample uses.
    salt: int | None
    #: The first generator that had the same state. Users seed two alike to crop a picture and its
    #: mask alike, so these get the same seed.
    leader: _Own | None
    trap: Trap | None = None
    #: Whether a sample has made it, and so drew from it unseeded.
    is_late: bool = False


class DatasetGenerators:
    """Seeds each just before the sample's first use of it, or else as the sample begins."""

    def __init__(self, made: dict[int, tuple[Any, Any]]) -> None:
        self._made = made
        self._all: dict[int, _Own] = {}
        self._unwatched = Generators([])
        #: Those that the present sample has used, and the salts that it gave them.
        self._used: dict[_Own, int] = {}
        #: The states to put back.
        self._saved: dict[Trap, Any] = {}
        self._is_loading = self._puts_back = self._by_worker = False
        self._torch_draws: TorchDraws | None = None
        #: A late generator that a later sample has used too.
        self.missed: Found | None = None

    def __contains__(self, generator: Any) -> bool:
        return id(generator) in self._all

    def __len__(self) -> int:
        return len(self._all)

    def look_at(self, search: Search) -> None:
        """Take up all that a whole search has found, and drop the rest."""
        self._by_worker = bool(_WORKER_NAMES & search.names)
        kept = {id(found.generator) for found in search.found}
        for key in self._made.keys() - kept:
            del self._made[key]
        replaced = {own.salt: own.leader for key, own in self._all.items() if key not in kept}
        self._all = {key: own for key, own in self._all.items() if key in kept}
        for own in self.adopt(search.found, search.bound):
            # A `worker_init_fn` replaces generators, but the training process has none.
            if own.salt is not None and own.salt in replaced:
                own.leader = replaced[own.salt]
        self._list_unwatched()

    def adopt(self, found: Iterable[Found], bound: set[int], late: bool = False) -> list[_Own]:
        new, first, occasion = [], dict[Any, _Own](), object()
        for one in found:
            if one.generator in self or (handle := handle_of(one.generator)) is None:
                continue
            # Out of a list with one for each worker, every worker takes another.
            per_worker = self._by_worker and isinstance(one.path.label, int)
            own = _Own(one, handle, None if per_worker else one.path.salt, None, is_late=late)
            if self._is_loading and not late:
                self._made[id(one.generator)] = one.generator, (handle.fingerprint(), occasion)
            _, likeness = self._made.get(id(one.generator)) or (None, handle.fingerprint())
            leader = first.setdefault(likeness, own)
            own.leader = None if leader is own else leader
            if id(one.generator) not in bound:
                own.trap = trap_for(one.generator, self._on_use)
            self._all[id(one.generator)] = own
            new.append(own)
        self._list_unwatched()
        for own in new if self._is_loading else ():
            self._watch(own)
            if own.trap is None and current.seed is not None:
                own.handle.seed(salted(current.seed, self._fixed_salt(own)))
        return new

    def _fixed_salt(self, own: _Own) -> int:
        own = own.leader or own
        return mix(*str(own.found.path).encode()) if own.salt is None else own.salt

    def _list_unwatched(self) -> None:
        unwatched = [own for own in self._all.values() if own.trap is None]
        of_torch = [own for own in unwatched if hasattr(own.found.generator, "manual_seed")]
        if len(of_torch) > _MOST_SEEDED_TORCH_GENERATORS and not self._is_loading:
            for own in of_torch:
                own.trap = TorchTrap(own.found.generator, self._on_use)
        watched = [o.found.generator for o in self._all.values() if type(o.trap) is TorchTrap]
        self._torch_draws = TorchDraws(watched, self._on_torch_draw) if watched else None
        # Paths that end alike, as in a set, are told apart by their number.
        salts: dict[int, list[_Own]] = {}
        handles = []
        for own in (own for own in unwatched if own.trap is None):
            salt, leader = self._fixed_salt(own), own.leader or own
            alike = salts.setdefault(salt, [])
            alike += [] if leader in alike else [leader]
            handles.append(own.handle._replace(salt=salt + alike.index(leader)))
        self._unwatched = Generators(handles)

    def _watch(self, own: _Own) -> None:
        if (trap := own.trap) is not None:
            if trap.arming_changes_state and self._puts_back and trap not in self._saved:
                self._saved[trap] = trap.get()
            trap.arm()

    def _on_torch_draw(self, generator: Any) -> None:
        own = self._all[id(generator)]
        assert isinstance(own.trap, TorchTrap)
        if own not in self._used:
            if own.trap.seeded_by_user:
                self._used[own] = 0
            else:
                own.trap.spring()

    def _on_use(self, trap: Trap) -> None:
        own = self._all[id(trap.generator)]
        leader = own.leader or own
        salt = leader.salt
        if salt is None:
            alike = (given for used, given in self._used.items() if (used.leader or used) is leader)
            salt = next(alike, -100 - len(self._used))
        self._used[own] = salt
        self.missed = self.missed or (own.found if own.is_late else None)
        if current.seed is not None:
            if self._puts_back and trap not in self._saved:
                self._saved[trap] = trap.get()
            trap.seed(salted(current.seed, salt))

    def seed(self, key: int) -> None:
        """Begin a sample."""
        self._unwatched.seed(key)
        while self._used:
            self._watch(self._used.popitem()[0])

    def states(self) -> dict[Found, Any]:
        """The fingerprints of those that this sample may have drawn from."""
        unwatched = (own for own in self._all.values() if own.trap is None)
        return {own.found: own.handle.fingerprint() for own in (*unwatched, *self._used)}

    def saver(self) -> Callable[[], None]:
        """A function that puts them back as they are now, later in the same sample."""
        used = dict(self._used)
        handles = Generators([*self._unwatched.handles, *(own.handle for own in used)])
        states = handles.save()

        def put_back() -> None:
            for own in self._used.keys() - used.keys():
                self._watch(own)
            for own in used:
                assert own.trap is not None
                own.trap.disarm()
            self._used = used
            handles.restore(states)

        return put_back

    def loading(self, function: Callable[[], T], puts_back: bool) -> T:
        """Call a function that loads samples. The training process wants its states back."""
        self._puts_back = puts_back
        unwatched, states = self._unwatched, self._unwatched.save() if puts_back else []

        def put_back() -> None:
            for own in self._all.values():
                if own.trap is not None:
                    own.trap.disarm()
            for trap, state in self._saved.items():
                trap.set(state)
            unwatched.restore(states)
            self._is_loading = False
            self._used.clear()
            self._saved.clear()

        return restoring(lambda: self._call(function), put_back)

    def _call(self, function: Callable[[], T]) -> T:
        self._is_loading = True
        for own in self._all.values():
            self._watch(own)
        with self._torch_draws or contextlib.nullcontext():
            return function()
