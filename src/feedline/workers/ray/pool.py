"""The pool of workers on a Ray cluster: tasks out, batches in, the lost replaced.

An actor runs its calls in order: `identify`, `set_up`, and any number of `load`. Ray retries none
of them. A call that fails means that its actor, or the node that held its result, is gone, and all
that the actor had not delivered goes to the others.
"""

from __future__ import annotations

import itertools
import os
import pickle
import time
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import cloudpickle

from feedline.batch.collate import LARGE_BYTES
from feedline.batch.task import Task, name_sample
from feedline.fetch.recipe import Recipe
from feedline.system import host
from feedline.transport.arena import Arena
from feedline.workers.deaths import Death, Recovery
from feedline.workers.messages import Reply, decode_outcomes
from feedline.workers.pool import Result
from feedline.workers.ray import actors as ray_actors
from feedline.workers.ray.actors import Actor
from feedline.workers.ray.shipment import ClusterShipment
from feedline.workers.ray.worker import Answer, clock_offset

import ray  # isort: skip  # After `ray_actors`, which says how to install it.

_LONGEST_WAIT_S = 0.25
# An actor that has not started after this long is taken to be waiting for a core.
_PATIENCE_S = 15.0
_TASKS_WHILE_OTHERS_START = 2


@dataclass(eq=False)
class _Worker:
    """The trainer's record of an actor in the pool."""

    actor: Actor
    number: int
    #: The call that it must answer before it is ready.
    preparing: Any = None
    #: By the reference to the answer, oldest first.
    tasks: dict[Any, Task] = field(default_factory=dict)
    leaving: bool = False

    def __str__(self) -> str:
        return f"DataLoader worker {self.number} ({self.actor.name or 'on Ray'})"

    @property
    def overdue(self) -> bool:
        return not self.actor.name and time.monotonic() - self.actor.asked_at > _PATIENCE_S


class RayPool:
    """A `Pool` of Ray actors, for seeded map datasets. Each batch is loaded whole, by one actor."""

    full = False

    def __init__(
        self,
        recipe: Recipe,
        count: int,
        recovery: Recovery,
        arena: Arena,
        spares: set[Actor] | None,
    ) -> None:
        """Actors for the next pool are left in `spares`, if given."""
        self._job = ray_actors.current_job()
        if self._job is None:
            raise RuntimeError('cluster="ray" needs a cluster: call ray.init() before loading')
        self._batched, self._recovery, self._arena = recipe.batched, recovery, arena
        self._spares = spares
        self._shipment = ClusterShipment(recipe)
        self._stored_recipe: Any = ray.put(self._shipment.pieces)
        self._shipment.pieces = []
        has_folder = ray.get_runtime_context().runtime_env.get("working_dir")
        self._folder = None if has_folder else os.getcwd()
        self._workers: list[_Worker] = []
        self._backlog: deque[Task] = deque()
        self.resize(count)

    def _staying(self) -> list[_Worker]:
        return [worker for worker in self._workers if not worker.leaving]

    @property
    def size(self) -> int:
        return len(self._staying())

    @property
    def starting(self) -> bool:
        return any(w.preparing is not None and not w.overdue for w in self._workers)

    def remote_cores(self) -> int | None:
        running = sum(worker.actor.has_core for worker in self._workers)
        return max(1, running + ray_actors.spare_cores() + ray_actors.free_cores())

    def resize(self, count: int) -> None:
        self._count = count
        for worker in sorted(self._staying(), key=lambda worker: not worker.actor.name)[count:]:
            worker.leaving = True
        self._remove_finished()
        while self.size < count and (actor := ray_actors.take_spare()):
            self._add(actor)
        # Another loader may hold every core until this one is done. So one worker needs none.
        will_start = any(w.actor.has_core or not w.actor.cores for w in self._staying())
        if self.size < count and not will_start and not ray_actors.free_cores():
            self._add(Actor(cores=0))
        while self.size < count:
            self._add(Actor(cores=1))

    def _add(self, actor: Actor) -> None:
        taken = {worker.number for worker in self._staying()}
        number = next(number for number in itertools.count() if number not in taken)
        self._workers.append(_Worker(actor, number, actor.identity))

    def _remove_finished(self) -> None:
        for worker in [worker for worker in self._workers if worker.leaving and not worker.tasks]:
            self._remove(worker)

    def _remove(self, worker: _Worker) -> None:
        self._workers.remove(worker)
        worker.actor.stop(gently=False)

    def _check_job(self) -> None:
        if ray_actors.current_job() != self._job:
            raise RuntimeError("this process has left the Ray cluster that its workers ran on")

    def submit(self, task: Task, worker: int | None = None, parts: int = 1) -> None:
        self._check_job()
        self._shipment.check(task.epoch)
        self._backlog.append(task)
        self._dispatch()

    def _dispatch(self) -> None:
        started = [worker for worker in self._staying() if worker.actor.name]
        others_coming = any(not (w.actor.name or w.overdue) for w in self._workers)
        while self._backlog and started:
            worker = min(started, key=lambda worker: len(worker.tasks))
            if others_coming and len(worker.tasks) >= _TASKS_WHILE_OTHERS_START:
                return
            task = self._backlog.popleft()
            worker.tasks[worker.actor.handle.load.remote(cloudpickle.dumps(task))] = task

    def poll(self, timeout_s: float) -> list[Result]:
        calls = {
            call: worker
            for worker in self._workers
            for call in (worker.preparing, *worker.tasks)
            if call is not None
        }
        if not calls:
            return []
        self._check_job()
        # Asking for all of them starts the transfer of every batch that is finished.
        done = ray.wait(list(calls), num_returns=len(calls), timeout=0)[0]
        if not done and timeout_s:
            done = ray.wait(list(calls), timeout=min(timeout_s, _LONGEST_WAIT_S))[0]
        results = []
        for call in done:
            if (worker := calls[call]) in self._workers:
                results += self._receive(worker, call)
        self._remove_finished()
        staying = self._staying()
        stuck = not any(worker.actor.name or not worker.actor.cores for worker in staying)
        if stuck and (late := [worker for worker in staying if worker.overdue]):
            self._remove(late[0])
            self._add(Actor(cores=0))
        self._dispatch()
        return results

    def _receive(self, worker: _Worker, call: Any) -> list[Result]:
        try:
            answer = ray.get(call)
        except ray.exceptions.RayError as error:
            self._handle_death(worker, error)
            return []
        if call in worker.tasks:
            return [self._accept(worker, worker.tasks.pop(call), answer)]
        if worker.actor.name:
            worker.preparing = None
        else:
            worker.actor.name, worker.actor.has_core = answer, True
            arguments = (self._stored_recipe, self._folder, worker.number, self._count)
            worker.preparing = worker.actor.handle.set_up.remote(*arguments)
        return []

    def _accept(self, worker: _Worker, task: Task, answer: Answer) -> Result:
        start = time.perf_counter()
        reply: Reply = pickle.loads(answer.message)[1]
        # Whatever the loop keeps or edits must not lie in the object store.
        if len(task.numbers) == 1 and reply.used_bytes >= LARGE_BYTES and self._arena.may_lease():
            outcomes = self._decode_in_arena(reply, task, answer)
        else:
            outcomes = decode_outcomes(reply, task, answer.memory, copy=True)
        assert reply.cost is not None
        reply.cost.transfer_s += time.perf_counter() - start
        self._recovery.record_progress()
        lag_s = answer.clock_offset_s - clock_offset()
        span = (reply.span[0] + lag_s, reply.span[1] + lag_s)
        return Result(task.epoch, task.numbers, outcomes, (), worker.number, reply.cost, span)

    def _decode_in_arena(self, reply: Reply, task: Task, answer: Answer) -> list[Any]:
        """Its pages are reused, and a GPU can read them where they are."""
        size, region = reply.used_bytes, self._arena.lend()
        try:
            region.segment.grow(size)
            memory = region.lease(size)[:size]
            host.prefault(memory)
            memory[:] = answer.memory[:size]
            return decode_outcomes(reply, task, memory, copy=False)
        finally:
            self._arena.take_back(region, size)
            self._arena.take_dropped()  # No worker has mapped them.

    def _loading(self, worker: _Worker) -> tuple[str, Any]:
        """What a worker is at, in words and as a place in the run."""
        if worker.preparing is not None or not worker.tasks:
            return "", None
        task = next(iter(worker.tasks.values()))
        words = name_sample(task.keys[0], -1, self._batched)
        more = f" and {len(task.numbers) - 1} more batches" if len(task.numbers) > 1 else ""
        return words + more, (task.epoch, task.positions[0])

    def _handle_death(self, worker: _Worker, error: Exception) -> None:
        self._remove(worker)
        errors = ray.exceptions
        hopeless = (errors.RayTaskError, errors.RuntimeEnvSetupError)
        starved = isinstance(error, errors.OutOfMemoryError)
        never_started = getattr(error, "actor_init_failed", False)
        if not starved and (isinstance(error, hopeless) or never_started):
            raise RuntimeError(
                f"{worker} failed. Does every node have the same Python, torch and Feedline?\n"
                f"{error}"
            ) from None
        if worker.preparing is None:  # A lost node takes many at once: no failure to start.
            self._recovery.record_progress()
        self._recovery.judge(Death(str(worker), None, *self._loading(worker), str(error), starved))
        # One by one, so that a batch which kills its worker can be named.
        tasks = [
            task.cut(slice(number, number + 1))
            for task in worker.tasks.values()
            for number in range(len(task.numbers))
        ]
        self._backlog.extendleft(reversed(tasks))
        self.resize(self._count)

    def describe(self) -> str:
        def doing(worker: _Worker) -> str:
            if not worker.actor.name:
                return "waiting for Ray to start it"
            return f"loading {self._loading(worker)[0] or 'the dataset'}"

        busy = [worker for worker in self._workers if worker.tasks or worker.preparing is not None]
        return "\n".join(f"{worker} is {doing(worker)}." for worker in busy)

    def dismiss(self) -> None:
        """A new actor takes each used one's core, and imports its libraries for the next pool."""
        workers, self._workers = self._workers, []
        if ray_actors.current_job() != self._job:
            return
        for worker in workers:
            actor = worker.actor
            if actor.name:
                actor.stop(gently=not worker.tasks and worker.preparing is None)
            if self._spares is not None and actor.cores:
                spare = Actor(cores=1, has_core=True) if actor.name else actor
                ray_actors.add_spare(spare, self._spares)

    def end(self) -> None:
        self.dismiss()
        self._backlog.clear()
        self._stored_recipe = None
