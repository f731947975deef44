"""`feedline run train.py ARGS`: an unmodified script on the engine, and a summary at its end."""

from __future__ import annotations

import argparse
import os
import sys
import weakref
from collections.abc import Sized
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from feedline.integrations.install import engine_of, install
from feedline.integrations.script import run_script
from feedline.stats import Stats


class _Alike:
    """Loaders of one description. Some scripts build one for every epoch, so few are kept."""

    def __init__(self, stats: Stats) -> None:
        self.count = 0
        self._kept = (stats, stats)

    @property
    def longest(self) -> Stats:
        return max(self._kept, key=lambda stats: stats.loop_s)

    def add(self, stats: Stats) -> None:
        self.count += 1
        self._kept = (self.longest, stats)


class Summary:
    """Notes the loaders that run, without keeping them or their datasets alive."""

    def __init__(self) -> None:
        self._seen: weakref.WeakSet[Stats] = weakref.WeakSet()
        self._loaders: dict[str, _Alike] = {}

    @property
    def has_loaders(self) -> bool:
        return bool(self._loaders)

    def note(self, loader: DataLoader[Any]) -> None:
        stats = engine_of(loader).resources.stats
        if stats not in self._seen:
            self._seen.add(stats)
            self._loaders.setdefault(_describe(loader), _Alike(stats)).add(stats)

    def __str__(self) -> str:
        rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK"))
        heading = "feedline" if rank is None else f"feedline, rank {rank}"
        if not self._loaders:
            return f"{heading}: no DataLoader ran on the engine in this process"
        parts = []
        for description, alike in self._loaders.items():
            stats = alike.longest
            among = f" (the longest-running of {alike.count})" if alike.count > 1 else ""
            advice = stats.advice() or "Nothing to change."
            parts.append(f"{heading}: {description}{among}\n{stats}\nNext: {advice}")
        return "\n\n".join(parts)


def _describe(loader: DataLoader[Any]) -> str:
    dataset = loader.dataset
    sized = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    size = f" of {len(dataset):,} samples" if sized else ""  # type: ignore[arg-type]
    return f"{type(loader).__name__} over {type(dataset).__name__}{size}"


def run_command(argv: list[str]) -> int:
    """`argv` is what follows `feedline run`. Returns the script's exit status."""
    parser = argparse.ArgumentParser(
        prog="feedline run",
        usage="%(prog)s [--num-workers auto] (SCRIPT | -m MODULE) [ARGS ...]",
        description="Run a script with Feedline's engine in every torch DataLoader.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "--num-workers",
        choices=["auto"],
        help="tune the workers of map datasets, which changes their random draws (seeded mode)",
    )
    parser.add_argument("-m", dest="module", action="store_true", help="run a module, not a file")
    parser.add_argument("command", nargs=argparse.REMAINDER, help="the script and its arguments")
    arguments = parser.parse_args(argv)
    command = arguments.command[arguments.command[:1] == ["--"] :]
    if not command:
        parser.error("name the script or module to run")
    summary, pid = Summary(), os.getpid()
    with install(arguments.num_workers, on_iterate=summary.note):
        status = run_script(command, arguments.module)
    if os.getpid() == pid and (summary.has_loaders or not status):
        sys.stdout.flush()
        sys.stderr.write(f"\n{summary}\n")  # In one piece, since ranks share a terminal.
    return status
