"""Where samples spend their time, by line of the user's code."""

from __future__ import annotations

import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Callable

from feedline.doctor import call_log, places
from feedline.doctor.profilers import Stacks
from feedline.doctor.results import HotLine

_LONGEST_SOURCE = 100


def hottest_lines(stacks: Stacks, entry: Callable[..., object], pattern: str = "") -> list[HotLine]:
    """Divides the time that was spent inside `entry` among lines, the largest share first.

    With a `pattern`, a line gets only the time in which it, or a frame below it, has a file or a
    source line that matches.
    """
    mark = entry.__code__.co_name, entry.__code__.co_filename
    callees: defaultdict[places.Place, Counter[str]] = defaultdict(Counter)
    total_s = 0.0
    for stack, seconds in stacks:
        start = next((n for n, f in enumerate(stack) if (f.function, f.place.file) == mark), None)
        frames = [] if start is None else stack[start + 1 :]
        frames = [frame for frame in frames if frame.place.file != call_log.__file__]
        lines = [frame.place for frame in frames]
        total_s += seconds if frames else 0
        if place := places.blame(lines):
            depth = len(lines) - 1 - lines[::-1].index(place)
            if any(
                re.search(pattern, at.file + " " + linecache.getline(*at)) for at in lines[depth:]
            ):
                callee = frames[depth + 1].function if frames[depth + 1 :] else ""
                callees[place][callee] += seconds  # type: ignore[assignment]
    hot = []
    for place, times in callees.items():
        source = linecache.getline(*place).strip()[:_LONGEST_SOURCE]
        hot.append(HotLine(str(place), source, times.total() / total_s, times.most_common(1)[0][0]))
    return sorted(hot, key=lambda line: -line.share)
