"""The arguments that our loader adds to torch's."""

from __future__ import annotations

import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Literal

from feedline.reporting.sizes import parse_bytes


class AutoWorkers(int):
    """`num_workers="auto"` as an attribute: an int, because frameworks compare and copy it."""


@dataclass(frozen=True)
class Options:
    auto: bool = False
    seed: int | None = None
    threads: int = 1
    memory_limit: int | str | None = None
    device: Any = None
    keep_on_cpu: Collection[str | int] = ()
    on_error: Literal["raise", "skip"] = "raise"
    shard: bool | Literal["exact"] = False
    cluster: Literal["ray"] | None = None

    def __post_init__(self) -> None:
        if self.seed is not None:
            if isinstance(self.seed, bool) or not hasattr(self.seed, "__index__"):
                raise TypeError(f"seed must be an int or None, not {self.seed!r}")
            object.__setattr__(self, "seed", operator.index(self.seed))
        if type(self.threads) is not int or self.threads < 1:
            raise ValueError(f"threads must be a positive int, not {self.threads!r}")
        if self.memory_limit is not None:
            parse_bytes(self.memory_limit, "memory_limit")
        choices: dict[str, tuple[object, ...]] = {
            "on_error": ("raise", "skip"),
            "shard": (False, True, "exact"),
            "cluster": (None, "ray"),
        }
        for name, allowed in choices.items():
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} must be one of {allowed}, not {getattr(self, name)!r}")

    @property
    def seeded(self) -> bool:
        return self.auto or self.seed is not None or bool(self.shard or self.cluster)

    def check_stream(self) -> None:
        """Refuse what only a map dataset can do."""
        for used, reason in (
            (self.threads > 1, "threads= needs a map dataset: a stream yields one at a time"),
            (
                self.on_error == "skip",
                'on_error="skip" needs a map dataset: an error ends a stream',
            ),
            (self.shard, "shard= needs a map dataset: a stream must pick its rank's share itself"),
            (self.cluster, "cluster= needs a map dataset: a stream cannot be rescheduled"),
        ):
            if used:
                raise ValueError(reason)
