"""`feedline run train.py ARGS`: an unmodified script on the engine, and a summary at its end."""

from __future__ import annotations

import argparse
import atexit
import functools
import os
import sys
import weakref
from collections.abc import Sized
from types import ModuleType
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from feedline.integrations.drivers import driver_of
from feedline.integrations.install import install
from feedline.integrations.patching import Call, Patch, adapt_when_imported, inherited_settings
from feedline.integrations.script import run_script
from feedline.stats import Stats
from feedline.system import ranks

_LIGHTNING_LAUNCHERS = [
    f"{package}.strategies.launchers.subprocess_script"
    for package in ("lightning.fabric", "lightning_fabric")
]


class _LoaderGroup:
    """The loaders that share a description.

    Some scripts build one for every epoch, so only two stats are kept: those of the loader that
    has run longest, and those of the latest, which may still overtake it.
    """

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
    """The stats of the loaders that ran. It keeps neither them nor their datasets alive."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._seen: weakref.WeakSet[Stats] = weakref.WeakSet()
        self._loaders: dict[str, _LoaderGroup] = {}
        #: Noted as loaders run, since a script may destroy its process group before it ends.
        self._rank: ranks.Rank | None = None

    def __reduce__(self) -> Any:
        return _summary_of_a_child, ()  # A spawned process prints a summary of its own.

    def show(self, even_if_empty: bool = False) -> None:
        if os.getpid() == self._pid and (self._loaders or even_if_empty):
            sys.stdout.flush()
            sys.stderr.write(f"\n{self}\n")  # In one piece, since ranks share a terminal.

    def note(self, loader: DataLoader[Any]) -> None:
        stats = driver_of(loader).stats
        if stats not in self._seen:
            self._seen.add(stats)
            self._rank = ranks.rank_in_job() or self._rank
            self._loaders.setdefault(_describe(loader), _LoaderGroup(stats)).add(stats)

    def __str__(self) -> str:
        rank = self._rank or ranks.rank_in_job()
        heading = "feedline" if rank is None else f"feedline, rank {rank.number}"
        if not self._loaders:
            return f"{heading}: no DataLoader ran on the engine in this process"
        parts = []
        for description, group in self._loaders.items():
            stats = group.longest
            among = f" (the longest-running of {group.count})" if group.count > 1 else ""
            advice = stats.advice() or "Nothing to change."
            parts.append(f"{heading}: {description}{among}\n{stats}\nNext: {advice}")
        return "\n\n".join(parts)


def _summary_of_a_child() -> Summary:
    summary = Summary()
    install(on_iterate=summary.note)
    atexit.register(summary.show)
    return summary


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
    relaunch = ["-m", "feedline", "run", *(["--num-workers=auto"] if arguments.num_workers else [])]
    for launcher in _LIGHTNING_LAUNCHERS:
        adapt_when_imported(launcher, functools.partial(_launch_ranks_with, relaunch))
    summary = inherited_settings()["feedline.run"] = Summary()
    with install(arguments.num_workers, on_iterate=summary.note):
        status = run_script(command, arguments.module)
    summary.show(even_if_empty=not status)
    return status


def _launch_ranks_with(relaunch: list[str], launcher: ModuleType) -> list[Patch]:
    """Lightning starts the other ranks by running the script again, which would leave us out."""

    def basic(call: Call) -> list[str]:
        python, *rest = call()
        return [python, *relaunch, *rest]

    def hydra(call: Call) -> Any:
        command, folder = call()
        return basic(lambda: command), folder

    return [
        Patch(launcher, "_basic_subprocess_cmd", basic),
        Patch(launcher, "_hydra_subprocess_cmd", hydra),
    ]
