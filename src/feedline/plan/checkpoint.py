"""The loader's `state_dict`. docs/resume.md describes the format, which users keep for years."""

from __future__ import annotations

import operator
from collections.abc import Mapping
from typing import Any

import torch

from feedline.batch.fingerprint import fingerprint
from feedline.options import Config
from feedline.plan import carried, samplers
from feedline.plan.mode import Mode
from feedline.plan.progress import Cursor, Progress, Start
from feedline.plan.set_epoch.caller import SetEpochCaller
from feedline.system import ranks

VERSION = 2


def identity(config: Config) -> dict[str, Any]:
    """What must be the same for a position to mean the same."""
    if config.is_stream:
        return {"dataset_length": None, "batch_size": config.batch_size, "order": "stream"}
    sampler, (batch_size, _) = config.key_sampler, config.grouping
    if samplers.is_plain_sequence(sampler):
        order = "sequential"
    elif samplers.is_plain_shuffle(sampler):
        order = "shuffled"
    elif sharding := samplers.existing_sharding(sampler):
        order = f"a sampler for one of {sharding[1]} ranks"
    else:
        order = "a sampler"
    length = len(config.dataset) if hasattr(config.dataset, "__len__") else None
    return {"dataset_length": length, "batch_size": batch_size, "order": order}


def save(config: Config, mode: Mode, progress: Progress, caller: SetEpochCaller) -> dict[str, Any]:
    """The place after the last delivered batch. Keys whose values are empty are left out."""
    shown = progress.cursor_to_save()
    cursor = progress.upcoming if shown is None or shown.is_finished else shown
    start = cursor.start if cursor else progress.next_start(redraws=progress.trains_on_peeks)
    epoch = start.epoch
    if cursor is not None and cursor.delivered:
        state = _in_mid_epoch(config, cursor)
    elif start.is_mid_epoch:  # A loaded place, from which nothing has been delivered yet.
        state = dict(start.saved)
    else:
        last = shown if shown and shown.is_finished else progress.latest
        left = dict(cursor.before if cursor else carried.after_exhaustion(config, mode, last))
        workers = left.pop("workers", start.saved.get("workers"))
        state = {"carried": left, "workers": workers, "set_epoch": caller.saved()}
        state["redraw"] = progress.trains_on_peeks and start.redraw
        # Kept workers have their seed, so that a resumed run must not draw one.
        kept = start.saved if last is None else last.details if last.keeps_workers else {}
        state["base_seed"] = kept.get("base_seed")
        epoch = shown.start.epoch + 1 if shown and not cursor else epoch
    seed = config.options.seed
    # Otherwise only a peek can have drawn a seed.
    if progress.has_begun or progress.trains_on_peeks or shown is not None:
        seed, state = mode.seed, state | progress.seeds.saved()
        state["drawn_by"] = _drawn_by(config) if seed is not None else None
    if state.get("workers"):
        state["num_workers"] = config.workers
    state = {name: value for name, value in state.items() if value}
    if state.get("position") and ranks.world_size() > 1 and not config.options.shard:
        state["rank"] = ranks.own_rank()
    head = {"version": VERSION, "seed": seed, "epoch": epoch, "position": state.get("position", 0)}
    return head | identity(config) | state | head


def _drawn_by(config: Config) -> list[int] | None:
    """This rank and its generator's seed, if ranks differ only by the seeds that they draw."""
    options, splits = config.options, samplers.existing_sharding(config.sampler)
    if ranks.world_size() == 1 or options.seed is not None or options.shard or splits:
        return None
    return [ranks.own_rank(), (config.generator or torch.default_generator).initial_seed()]


def _in_mid_epoch(config: Config, cursor: Cursor) -> dict[str, Any]:
    state = cursor.state()
    if not config.is_stream:
        state["carried"] = state["carried"] | {"datasets": carried.datasets(config)}
    return state


def load(config: Config, state: Mapping[str, Any]) -> Start:
    """The place that a state names. Raises if it does not fit this loader, and changes nothing."""
    if not isinstance(state, Mapping) or not {"version", "epoch", "position"} <= state.keys():
        raise ValueError(f"this is not the state_dict of a Feedline loader: {str(state)[:200]}")
    if state["version"] > VERSION:
        raise ValueError(
            f"the state has format version {state['version']}, but this Feedline reads only up to "
            f"version {VERSION}. Upgrade Feedline."
        )
    saved = _from_version_1(state) if state["version"] == 1 else dict(state)
    saved.pop("_iterator_finished", None)  # Accelerate adds it.
    if ranks.world_size() > 1 and not config.options.shard:
        saved = _for_this_rank(saved)
    start = Start(saved["epoch"], saved, saved.get("redraw", 0))
    _check(config, start)
    theirs, ours = saved.get("drawn_by"), _drawn_by(config)
    if (
        theirs
        and ours
        and all(map(operator.ne, theirs, ours))
        and config.options.ask_for_seeded_mode
    ):
        # With another rank's seed, this one would give the same batches as that from now on.
        saved |= {"seed": None, "global_keys": None, "sampler_keys": None}
    return start


def _from_version_1(state: Mapping[str, Any]) -> dict[str, Any]:
    """Version 1 has no checksums. It counts a stream in batches, and has other keys."""
    saved, size = dict(state), state["batch_size"] or 1

    def snapshot(own: Mapping[str, Any], items: int) -> dict[str, Any]:
        parts = {name: own[name] for name in ("iterable", "iterator") if name in own}
        return {"state": parts, "items": items, "checksum": None, "generators": own.get("draws")}

    saved["set_epoch"] = [{"epoch": epoch} for epoch in saved.pop("told", ())]
    if "sampler" in state or "opening" in state:
        saved["sampler"] = {"items": state["position"], "opening": saved.pop("opening", [])}
    if "sampler" in state:
        own, samples = state["sampler"]
        saved["sampler"] |= {"snapshot": snapshot(own, state["position"]), "samples": samples}
    saved["replicas"] = [
        {"items": batches * size}
        | ({"snapshot": snapshot(own, own["batches"] * size)} if own else {})
        | ({"draws": state["draws"]} if "draws" in state else {})
        for batches, own in state.get("replicas", ())
    ]
    return saved


def _for_this_rank(saved: dict[str, Any]) -> dict[str, Any]:
    """All ranks may load one rank's state, whose checksums say nothing of the others' samples."""
    if saved.get("rank") != ranks.own_rank():
        unchecked: dict[str, Any] = {"checksum": None, "opening": ()}
        if "sampler" in saved:
            saved["sampler"] = saved["sampler"] | unchecked
        saved["replicas"] = [replica | unchecked for replica in saved.get("replicas", ())]
        saved["set_epoch"] = [one | {"sequences": []} for one in saved.get("set_epoch", ())]
    return saved | {"rank": ranks.own_rank()}


def _check(config: Config, start: Start) -> None:
    saved, seed = start.saved, config.options.seed
    for name, own in identity(config).items():
        if saved[name] != own:
            raise ValueError(
                f"the state was saved with {name}={saved[name]!r}, but this loader has {own!r}. "
                "Build the loader as before, or start at an epoch with loader.set_epoch()."
            )
    if None not in (seed, saved["seed"]) and seed != saved["seed"]:
        raise ValueError(
            f"the state was saved with seed={saved['seed']}, but this loader has seed={seed}. "
            "Pass the saved seed, or none."
        )
    if config.options.ask_for_seeded_mode and saved["seed"] is None and start.is_mid_epoch:
        raise ValueError(
            "the state was saved in mid-epoch in matching mode, but this loader is in seeded mode, "
            'whose order is another. Finish the epoch without seed=, shard= and num_workers="auto".'
        )
    if saved.get("ahead") and (config.in_order or not config.workers):
        raise ValueError(
            "the state was saved with in_order=False and workers, but this loader has "
            f"in_order={config.in_order} and num_workers={config.workers}"
        )
    if (replicas := len(saved.get("replicas", ()))) and replicas != max(1, config.workers):
        raise ValueError(
            f"the state is of a stream read by {replicas} workers, but this loader has "
            f"num_workers={config.workers}, and a stream's batches depend on that number"
        )
    datasets = saved.get("carried", {}).get("datasets", ())
    states = [[part.get("now") for part in parts] for _, parts in saved.get("workers", ())]
    unchanged = fingerprint([part.get("now") for part in datasets])
    if set(map(fingerprint, states)) - {unchanged} and saved["num_workers"] != config.workers:
        raise ValueError(
            f"the state holds the dataset's own state in each of {saved['num_workers']} workers, "
            f"but this loader has num_workers={config.workers}"
        )
