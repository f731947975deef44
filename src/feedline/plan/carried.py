"""What one epoch leaves to the next in the user's objects: their own states and generators."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from feedline.options import Config
from feedline.plan import user_state
from feedline.plan.mode import Mode
from feedline.plan.progress import Cursor
from feedline.randomness.generators import Generators, handles_of, states_from_text, states_to_text
from feedline.system import ranks


def _generators(mode: Mode) -> Generators:
    return Generators(handles_of(_carried_generators(mode)))


def _carried_generators(mode: Mode) -> list[Any]:
    """All ranks may load one rank's state. Only torch's tell whether they were seeded alike."""
    generators, is_alone = mode.carried_generators(), ranks.world_size() == 1
    return [one for one in generators if is_alone or isinstance(one, torch.Generator)]


def _initial_seeds(mode: Mode) -> list[int]:
    several = ranks.world_size() > 1
    return [one.initial_seed() for one in _carried_generators(mode)] if several else []


def datasets(config: Config) -> list[Any]:
    return [user_state.as_it_is(part) for part in user_state.stateful_parts(config.dataset)]


def capture(config: Config, mode: Mode, last: Cursor | None) -> dict[str, Any]:
    """The objects as they are now. `last` is the epoch that has left them so."""
    carried: dict[str, Any] = {"datasets": datasets(config)}
    if (generators := _generators(mode)).handles:
        carried["generators"] = states_to_text(generators.save())
        carried["initial_seeds"] = _initial_seeds(mode)
    carried["sampler"] = user_state.as_it_is(config.key_sampler)
    if last is not None and last.keeps_workers:
        carried["workers"] = [list(pair) for pair in last.worker_states.items()]
    return {name: value for name, value in carried.items() if value}


def for_mid_epoch(config: Config, before: Mapping[str, Any]) -> dict[str, Any]:
    """The part of `before` that a replay starts from. The order saves what it iterates over."""
    names = ["generators", "initial_seeds"] + ["datasets"] * (
        config.is_stream and config.workers > 0
    )
    return {name: before[name] for name in names if name in before}


def after_exhaustion(config: Config, mode: Mode, last: Cursor | None) -> dict[str, Any]:
    """`capture` for a state on an epoch's last batch, before the sampler is asked for another."""
    if last is None or not last.is_finished or last.order.exhausts_after > last.order.taken:
        return capture(config, mode, last)

    def later() -> dict[str, Any]:
        last.order.draw_on_exhaustion()
        return capture(config, mode, last)

    return _generators(mode).preserving(later)


def restore(config: Config, mode: Mode, carried: Mapping[str, Any]) -> None:
    if "sampler" in carried:
        user_state.put_as_it_was(config.key_sampler, carried["sampler"])
    parts = user_state.stateful_parts(config.dataset)
    for part, saved in zip(parts, carried.get("datasets", ()), strict=False):
        user_state.put_as_it_was(part, saved)
    if "generators" in carried and carried.get("initial_seeds", []) == _initial_seeds(mode):
        _generators(mode).restore(states_from_text(carried["generators"]))
