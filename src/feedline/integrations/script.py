"""Runs a script or a module in this process, as the `python` command would."""

from __future__ import annotations

import os
import runpy
import signal
import sys
from collections.abc import Sequence
from types import TracebackType

_CANNOT_OPEN = 2


def run_script(argv: Sequence[str], module: bool = False) -> int:
    """Run `argv[0]` as `__main__` with the rest as its arguments, and return its exit status.

    An uncaught error is printed. A `BaseException` of the caller's own passes through.
    """
    target = argv[0]
    if not module and not os.path.exists(target):
        hint = f". Leave out {target!r}" if target.startswith("python") else ""
        print(f"feedline: cannot open {target!r}: no such file{hint}", file=sys.stderr)
        return _CANNOT_OPEN
    own_argv, own_path = sys.argv, sys.path[:]
    sys.argv = list(argv)
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.getcwd() if module else os.path.dirname(os.path.realpath(target))
    try:
        if module:
            runpy.run_module(target, run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(os.path.abspath(target), run_name="__main__")
    except SystemExit as request:
        if request.code is None or isinstance(request.code, int):
            return request.code or 0
        print(request.code, file=sys.stderr)
        return 1
    except (Exception, KeyboardInterrupt) as error:
        error.__traceback__ = _from_the_script(error.__traceback__)
        sys.excepthook(type(error), error, error.__traceback__)
        return 128 + signal.SIGINT if isinstance(error, KeyboardInterrupt) else 1
    finally:
        sys.argv, sys.path[:] = own_argv, own_path
    return 0


def _from_the_script(trace: TracebackType | None) -> TracebackType | None:
    while trace is not None and trace.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
        trace = trace.tb_next
    return trace
