"""Matching mode's randomness: the global generators are seeded once in each worker, as by torch.

torch leaves alone a generator that the dataset holds itself. Each worker then draws the same
numbers from its copy, and each epoch's workers draw them again. Here each copy gets its own seed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from feedline.randomness.draws import Draws, RecordedDraws
from feedline.randomness.first_use import Site, find_sites
from feedline.randomness.generators import Handle, global_handles, handle_of, salted
from feedline.randomness.search import Found, SearchCache
from feedline.randomness.seeder import Seeder
from feedline.randomness.traps import trap_for
from feedline.system.interrupts import restoring


def _used_by(function: Callable[[], None], generators: list[Any]) -> set[int]:
    """The ids of the generators that a function uses, even to give one the seed that it had."""
    used: set[int] = set()
    known = set(map(id, generators))
    made = (trap_for(one, lambda trap: used.add(id(trap.generator))) for one in generators)
    traps, earlier = [trap for trap in made if trap is not None], sys.getprofile()

    def note_method(frame: Any, event: str, method: Any) -> None:
        """For torch's generators, which have no trap."""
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
    """Matching mode's seeder. With `reseeds_copies`, it seeds the dataset's own generators.

    Set-up on first use relies on drawing alike in all workers. So a generator that such set-up can
    reach stays as under torch, until that is done for good.
    """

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
        #: The generators that are yet to be seeded, and the set-up that some of them wait for.
        self._unseeded: dict[Found, Handle] = {}
        self._sites: list[tuple[Site, set[int]]] = []
        #: The seeded ones with their states just afterwards, until one has been drawn from.
        self._undrawn: list[tuple[Found, Handle, Any]] = []
        self._batches = 0

    def start_worker(self, worker_seed: int, worker_init_fn: Callable[[], None] | None) -> None:
        found = self.search.found if self._reseeds_copies else []
        handles = {one: handle for one in found if (handle := handle_of(one.generator))}
        if not handles:
            super().start_worker(worker_seed, worker_init_fn)
            return
        states = {one: handle.fingerprint() for one, handle in handles.items()}
        generators = [one.generator for one in handles]
        used = _used_by(worker_init_fn, generators) if worker_init_fn else ()
        # Generators that the user seeded alike get one salt, and so stay alike.
        salts = {state: salt for salt, state in enumerate(states.values())}
        self._unseeded = {
            one: handle._replace(salt=salts[states[one]])
            for one, handle in handles.items()
            if id(one.generator) not in used and handle.fingerprint() == states[one]
        }
        for site in find_sites(self.search):
            if not site.is_done:
                reached = set(map(id, site.generators(self.search, self._search_cache)))
                held = {salts[states[one]] for one in handles if id(one.generator) in reached}
                self._sites += [(site, held)] if held else []
        self._worker_seed = worker_seed
        self._seed_those_that_are_free()

    def _seed_those_that_are_free(self) -> None:
        held = {salt for _, salts in self._sites for salt in salts}
        for one in [one for one, handle in self._unseeded.items() if handle.salt not in held]:
            handle = self._unseeded.pop(one)
            handle.seed(salted(self._worker_seed, handle.salt))
            self._undrawn.append((one, handle, handle.fingerprint()))

    def end_batch(self) -> None:
        self._batches += 1
        if self._batches & (self._batches - 1):  # It looks ever more rarely.
            return
        drawn = (one for one, handle, state in self._undrawn if handle.fingerprint() != state)
        if first := next(drawn, None):
            self._undrawn = []
            self._log_lines.append(
                f"the generator {first.path} would draw the same numbers in every worker and "
                "epoch, so each worker has seeded its copy. keep_repeats=True leaves it alone."
            )
        # Set-up that seeds a generator is the user's own cure for the repeats.
        self._sites = [(s, held) for s, held in self._sites if s.block.sets_seed or not s.is_done]
        self._seed_those_that_are_free()

    def stream_draws(self, epoch: int, replica: int, batch_size: int, saved: Any) -> Draws:
        return RecordedDraws(global_handles(), [], saved)
