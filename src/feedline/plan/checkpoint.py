"""The loader's `state_dict`. docs/resume.md describes the format, which users keep for years."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from feedline.plan import samplers
from feedline.plan.planner import batching
from feedline.plan.sampler_draws import Draws
from feedline.plan.schedule import Cursor, Schedule

VERSION = 1


def _identity(loader: DataLoader[Any]) -> dict[str, Any]:
    """What must be the same for a position to mean the same."""
    if isinstance(loader.dataset, IterableDataset):
        return {"dataset_length": None, "batch_size": loader.batch_size, "order": "stream"}
    sampler, batch_size, _ = batching(loader)
    if samplers.is_plain_sequence(sampler):
        order = "sequential"
    elif samplers.is_plain_shuffle(sampler):
        order = "shuffled"
    elif sharding := samplers.existing_sharding(sampler):
        order = f"a sampler for one of {sharding[1]} ranks"
    else:
        order = "a sampler"
    length = len(loader.dataset) if hasattr(loader.dataset, "__len__") else None
    return {"dataset_length": length, "batch_size": batch_size, "order": order}


def save(loader: DataLoader[Any], schedule: Schedule, seed: int | None) -> dict[str, Any]:
    cursor = schedule.pending or schedule.cursor or Cursor(schedule.epoch)
    if cursor.finished:
        cursor = Cursor(cursor.epoch + 1)
    done = cursor.delivered - len(cursor.ahead)
    position = cursor.start + done * cursor.step
    state: dict[str, Any] = {
        "version": VERSION,
        "seed": seed,
        "epoch": cursor.epoch,
        "position": position,
    }
    state |= _identity(loader)
    if position or cursor.ahead:
        details = {
            "maybe_finished": cursor.maybe_finished
            if cursor is schedule.pending
            else cursor.total is None,
            "draws": cursor.draws.saved() if isinstance(cursor.draws, Draws) else cursor.draws,
            "base_seed": cursor.base_seed,
            "told": list(cursor.told),
            "sampler": list(cursor.marks.get(done, ())),
            "opening": list(cursor.opening),
            "ahead": sorted(number - done for number in cursor.ahead),
            "replicas": [list(replica) for replica in cursor.replicas],
            "turn": cursor.turn,
        }
        state |= {name: value for name, value in details.items() if value}
    return state


def load(
    loader: DataLoader[Any], state: Mapping[str, Any], seed: int | None, seeded: bool
) -> Cursor:
    """The place that a state names. `seed` is the loader's explicit one. Changes nothing."""
    if not isinstance(state, Mapping) or not {"version", "epoch", "position"} <= state.keys():
        raise ValueError(f"this is not the state_dict of a Feedline loader: {str(state)[:200]}")
    if state["version"] > VERSION:
        raise ValueError(
            f"the state has format version {state['version']}, but this Feedline reads only up to "
            f"version {VERSION}. Upgrade Feedline."
        )
    for name, own in _identity(loader).items():
        if state[name] != own:
            raise ValueError(
                f"the state was saved with {name}={state[name]!r}, but this loader has {own!r}. "
                "Build the loader as before, or start at an epoch with loader.set_epoch()."
            )
    if None not in (seed, state["seed"]) and seed != state["seed"]:
        raise ValueError(
            f"the state was saved with seed={state['seed']}, but this loader has seed={seed}. "
            "Pass the saved seed, or none."
        )
    cursor = Cursor(
        state["epoch"],
        state["position"],
        maybe_finished=state.get("maybe_finished", False),
        draws=state.get("draws"),
        base_seed=state.get("base_seed"),
        told=list(state.get("told", ())),
        marks={0: tuple(state["sampler"])} if "sampler" in state else {},
        opening=list(state.get("opening", ())),
        ahead=set(state.get("ahead", ())),
        replicas=[tuple(replica) for replica in state.get("replicas", ())],
        turn=state.get("turn", 0),
    )
    cursor.delivered = len(cursor.ahead)
    if seeded and state["seed"] is None and (cursor.start or cursor.ahead):
        raise ValueError(
            "the state was saved in mid-epoch in matching mode, but this loader is in seeded mode, "
            'whose order is another. Finish the epoch without seed=, shard= and num_workers="auto".'
        )
    if cursor.ahead and (loader.in_order or not loader.num_workers):
        raise ValueError(
            "the state was saved with in_order=False and workers, but this loader has "
            f"in_order={loader.in_order} and num_workers={loader.num_workers}"
        )
    if cursor.replicas and len(cursor.replicas) != max(1, loader.num_workers):
        raise ValueError(
            f"the state is of a stream read by {len(cursor.replicas)} workers, but this loader has "
            f"num_workers={loader.num_workers}, and a stream's batches depend on that number"
        )
    return cursor
