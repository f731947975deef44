"""Where samples spend their time, by line of the user's code."""

from __future__ import annotations

import linecache
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from feedline.doctor import places, watchers
from feedline.doctor.places import Place
from feedline.doctor.profilers import Stacks

_LONGEST_SOURCE = 100


@dataclass(frozen=True)
class HotLine:
    place: str
    source: str
    #: Of the samples' time.
    share: float
    #: The function that most of it is spent in, or "" for the line itself.
    inside: str


def hottest_lines(stacks: Stacks, entry: Callable[..., object]) -> list[HotLine]:
    """Divides the time that was spent inside `entry`."""
    mark = entry.__code__.co_name, entry.__code__.co_filename
    callees: defaultdict[Place, Counter[str]] = defaultdict(Counter)
    total_s = 0.0
    for stack, seconds in stacks:
        start = next((n for n, f in enumerate(stack) if (f.function, f.place.file) == mark), None)
        frames = [] if start is None else stack[start + 1 :]
        lines = [frame.place for frame in frames]
        total_s += seconds if frames else 0
        if place := places.blame(lines):
            below = frames[len(lines) - lines[::-1].index(place) :]
            names = [frame.function for frame in below if frame.place.file != watchers.__file__]
            callees[place][names[0] if names else ""] += seconds  # type: ignore[assignment]
    hot = [
        HotLine(
            str(place),
            linecache.getline(*place).strip()[:_LONGEST_SOURCE],
            times.total() / total_s,
            times.most_common(1)[0][0],
        )
        for place, times in callees.items()
    ]
    return sorted(hot, key=lambda line: -line.share)
