"""Two sampling profilers behind one function.

py-spy looks in from outside, so it sees the exact line and slows nothing, but macOS and some
containers do not let it. pyinstrument runs anywhere. It looks only as functions are called and
return, so it charges an operator's time, as in `a @ b`, to the next line that makes a call.
"""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sysconfig
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from pyinstrument import Profiler

from feedline.doctor.places import Place
from feedline.system.tracing import let_children_trace

_SAMPLES_PER_S = 500
_RESEND_S = 0.2


class Frame(NamedTuple):
    function: str
    place: Place


#: Stacks, outermost frame first, each with the time that it stands for.
Stacks = list[tuple[list[Frame], float]]


def _py_spy(work: Callable[[], object]) -> Stacks | None:
    """None if it may not attach."""
    program = shutil.which("py-spy", path=sysconfig.get_path("scripts")) or shutil.which("py-spy")
    if program is None or os.name != "posix":  # Windows has no signal to stop it with.
        return None
    let_children_trace()
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "profile.json")
        command = [program, "record", "--idle", "--full-filenames", "--format=speedscope"]
        command += [f"--pid={os.getpid()}", f"--rate={_SAMPLES_PER_S}", f"--output={output}"]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as spy:
            assert spy.stdout is not None
            try:
                if b"Sampling" not in spy.stdout.readline():
                    return None
                work()
            finally:
                # It says "Sampling" before it listens for the signal, so the first may be lost.
                while spy.poll() is None:
                    spy.send_signal(signal.SIGINT)
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        spy.communicate(timeout=_RESEND_S)
        if spy.returncode:
            return None
        recording = json.loads(output.read_bytes())
    frames = [
        Frame(frame["name"].rpartition(".")[2], Place(frame["file"], frame["line"]))
        for frame in recording["shared"]["frames"]
    ]
    return [
        ([frames[number] for number in stack], seconds)
        for thread in recording["profiles"]
        for stack, seconds in zip(thread["samples"], thread["weights"], strict=True)
    ]


def _parse_frame(text: str) -> Frame:
    """It is "function, file, first line", then attributes, of which "l" is the present line."""
    identifier, *attributes = text.split("\x01")
    function, file, first_line = identifier.split("\x00")
    line = next((word[1:] for word in attributes if word[0] == "l"), first_line)
    return Frame(function, Place(file, max(0, int(line))))


def _pyinstrument(work: Callable[[], object]) -> Stacks:
    with Profiler(1 / _SAMPLES_PER_S, async_mode="disabled") as profiler:
        work()
    assert profiler.last_session is not None
    records = profiler.last_session.frame_records
    return [(list(map(_parse_frame, stack)), seconds) for stack, seconds in records]


def sample_stacks(work: Callable[[], object]) -> tuple[Stacks, bool]:
    """The stacks of `work`, and whether their lines are exact."""
    stacks = _py_spy(work)
    return (stacks, True) if stacks else (_pyinstrument(work), False)
