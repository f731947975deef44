"""Matching mode's randomness: the global generators are seeded once in each worker, as by torch.

torch leaves alone a generator that the dataset holds itself. Each worker then draws the same
numbers from its copy, and each epoch's workers draw them again. Here each copy gets its own seed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, TypeVar

from feedline.randomness.draws import Draws, RecordedDraws
from feedline.randomness.first_use import FirstUse, SetUp
from feedline.randomness.generators import Generators, global_handles, handle_of
from feedline.randomness.search import Found, SearchCache
from feedline.randomness.seeder import Seeder
from feedline.randomness.traps import trap_for
from feedline.system.interrupts import restoring

T = TypeVar("T")


def _used_by(function: Callable[[], None], generators: list[Any]) -> set[int]:
    """The ids of the generators that a function uses, even to give one the seed that it had."""
    used: set[int] = set()
    known = set(map(id, generators))
    made = (trap_for(one, lambda trap: used.add(id(trap.generator))) for one in generators)
    traps, earlier = [trap for trap in made if trap is not None], sys.getprofile()

    def note_method(
        frame: Any, event: str, method: Any
    ) -> None:  # For torch's, which have no trap.
        if event == "c_call" and id(getattr(method, "__self__", None)) in known:
            used.add(id(method.__self__))

    def watched() -> None:
        for trap in traps:
            trap.arm()
        sys.setprofile(note_method if len(traps) < len(generators) else earlier)
        function()

    def put_back() -> None:
        sys.setprofile(earlier)
        for trap in traps:
            trap.disarm()

    restoring(watched, put_back)
    return used


class WorkerSeeder(Seeder):
    """Matching mode's seeder. With `reseeds_copies`, it seeds the dataset's own generators."""

    def __init__(
        self,
        seed: int,
        dataset: Any,
        collate_fn: Any,
        search_cache: SearchCache,
        reseeds_copies: bool,
    ) -> None:
        super().__init__(seed, dataset, collate_fn, search_cache)
        self._reseeds_copies = reseeds_copies
        self._first_use: FirstUse | None = None

    def start_worker(self, worker_seed: int, worker_init_fn: Callable[[], None] | None) -> None:
        found = self.search.found if self._reseeds_copies else []
        handles = {one: handle for one in found if (handle := handle_of(one.generator))}
        if not handles:
            super().start_worker(worker_seed, worker_init_fn)
            return
        fingerprints = {one: handle.fingerprint() for one, handle in handles.items()}
        used = (
            _used_by(worker_init_fn, [one.generator for one in handles]) if worker_init_fn else ()
        )
        self._repeating: list[Found] = [
            one
            for one, handle in handles.items()
            if id(one.generator) not in used and handle.fingerprint() == fingerprints[one]
        ]
        # Generators that the user seeded alike stay alike.
        salts = {fingerprint: salt for salt, fingerprint in enumerate(fingerprints.values())}
        self._own = Generators(
            handles[f]._replace(salt=salts[fingerprints[f]]) for f in self._repeating
        )
        self._other_states = self._own.save()
        self._own.seed(worker_seed)
        self._unused, self._tasks = self._own.fingerprint(), 0
        self._first_use = FirstUse(self.search, self)

    def set_up_begins(self) -> None:
        """Set-up relies on drawing alike in all workers, so it gets the states that torch's has."""
        states, self._other_states = self._other_states, self._own.save()
        self._own.restore(states)

    def set_up_ends(self, set_up: SetUp) -> None:
        self.set_up_begins()

    def loading(self, function: Callable[[], T]) -> T:
        if self._first_use is None:
            return function()
        result = self._first_use.watching(function)
        self._tasks += 1
        if self._unused and not self._tasks & (self._tasks - 1):  # Ever more rarely.
            fingerprints = zip(self._repeating, self._own.fingerprint(), self._unused, strict=True)
            if drawn := next((one for one, now, then in fingerprints if now != then), None):
                self._unused = []
                self._log_lines.append(
                    f"the generator {drawn.path} would draw the same numbers in every worker and "
                    "epoch, so each worker has seeded its copy. keep_repeats=True leaves it alone."
                )
        return result

    def stream_draws(self, epoch: int, replica: int, batch_size: int, saved: Any) -> Draws:
        return RecordedDraws(global_handles(), [], saved)
