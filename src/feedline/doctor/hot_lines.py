"""Where samples spend their time, by line of the user's code, from pyinstrument's stacks."""

from __future__ import annotations

import linecache
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from pyinstrument import Profiler

from feedline.doctor import places
from feedline.doctor.places import Place

_INTERVAL_S = 0.0005
_LONGEST_SOURCE = 100


@dataclass(frozen=True)
class HotLine:
    place: str
    source: str
    #: Of the samples' time.
    share: float
    #: The function that most of it is spent in, or "" for the line itself.
    inside: str


def _frame(text: str) -> tuple[str, Place]:
    """A frame is "function, file, first line", then attributes, of which "l" is the line."""
    identifier, *attributes = text.split("\x01")
    function, file, first_line = identifier.split("\x00")
    line = next((word[1:] for word in attributes if word[0] == "l"), first_line)
    return function, Place(file, max(0, int(line)))


def profile(work: Callable[[], object], entry: Callable[..., object]) -> list[HotLine]:
    """Run `work`, and divide the time that it spends inside `entry`. The hottest come first."""
    profiler = Profiler(_INTERVAL_S, async_mode="disabled")
    profiler.start()
    try:
        work()
    finally:
        session = profiler.stop()
    code = entry.__code__
    mark = f"{code.co_name}\x00{code.co_filename}\x00"
    callees: defaultdict[Place, Counter[str]] = defaultdict(Counter)
    total_s = 0.0
    for stack, seconds in session.frame_records:
        start = next((n for n, frame in enumerate(stack) if frame.startswith(mark)), None)
        frames = [] if start is None else [_frame(frame) for frame in stack[start + 1 :]]
        lines = [place for _, place in frames]
        total_s += seconds if frames else 0
        if place := places.blame(lines):
            below = frames[len(lines) - lines[::-1].index(place) :]
            names = [name for name, _ in below if name != "watched"]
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
