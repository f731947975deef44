"""`feedline doctor`."""

from __future__ import annotations

import argparse
import contextlib
import math
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from feedline.cli.targets import find_target
from feedline.doctor import DEFAULT_SECONDS, diagnose, places, require_extra
from feedline.doctor.errors import DiagnosisError
from feedline.reporting.display import printable

if TYPE_CHECKING:
    from feedline.doctor.report import Report

_SCRIPT_STEPS = 50


def _positive(kind: type) -> Callable[[str], float]:
    def positive_number(text: str) -> float:
        value: float = kind(text)
        if not 0 < value < math.inf:
            raise ValueError(text)
        return value

    return positive_number


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "feedline doctor",
        usage="%(prog)s [options] FILE.py:NAME\n       %(prog)s [options] -- [-m] SCRIPT [ARGS]",
        description="Find out whether a training loop waits for data, why, and what to change.",
    )
    add, count = parser.add_argument, _positive(int)
    add("target", nargs="?", help="a loader, a dataset, or a function that returns one")
    add("--step", metavar="FILE.py:NAME", help="a function that trains on one batch")
    add("--steps", type=count, metavar="N", help=f"steps for each loop (a script: {_SCRIPT_STEPS})")
    add("--seconds", type=_positive(float), default=DEFAULT_SECONDS, help="the time limit (20)")
    add("--batch-size", type=count, metavar="N", help="for a bare dataset (32)")
    add("--loader", type=count, metavar="N", help="the Nth loader that the script loops over")
    add("--json", action="store_true", help="print the report as JSON")
    add("--html", type=Path, metavar="FILE", help="write the report as a page, with charts")
    return parser


def _parse(argv: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = _parser()
    split = argv.index("--") if "--" in argv else len(argv)
    options, script = parser.parse_args(argv[:split]), argv[split + 1 :]
    if bool(options.target) == bool(script) or script == ["-m"]:
        parser.error("give either a target such as train.py:make_loader, or -- and a script")
    if script and (options.step or options.batch_size):
        parser.error("a script brings its own step and batch size")
    if options.loader and not script:
        parser.error("--loader is for a script")
    if options.html:
        options.html = options.html.absolute()  # The user's code may change the folder.
        if options.html.is_dir() or not options.html.parent.is_dir():
            parser.error(f"--html cannot write {printable(str(options.html))}")
        if options.html.suffix.lower() == ".py":
            parser.error("--html needs the name of a page to write, not of a script")
    return options, script


@contextlib.contextmanager
def _output_diverted() -> Iterator[None]:
    """Standard output is the report's, so what the user's code prints goes to standard error."""
    sys.stdout.flush()
    report_stream = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(report_stream, 1)
        os.close(report_stream)


def _examine(options: argparse.Namespace, script: list[str]) -> Report:
    if script:
        from feedline.doctor.script import diagnose_script

        module, steps = script[0] == "-m", options.steps or _SCRIPT_STEPS
        return diagnose_script(script[module:], module, options.seconds, steps, options.loader)
    loader, step = find_target(options.target), options.step and find_target(options.step)
    limits = {"seconds": options.seconds, "steps": options.steps, "batch_size": options.batch_size}
    try:
        return diagnose(loader, step, **limits)
    except DiagnosisError:
        raise
    except (Exception, SystemExit) as error:  # From the target's function, or from the step.
        raise DiagnosisError(places.brief(error)) from None


def doctor_command(argv: list[str]) -> int:
    options, script = _parse(argv)
    try:
        require_extra()
        with _output_diverted():
            report = _examine(options, script)
        from rich.console import Console

        if options.json:
            print(report.to_json())
        else:
            Console(highlight=False).print(report, soft_wrap=True)
        if options.html:
            options.html.write_text(report.to_html(), encoding="utf-8")
    except (DiagnosisError, ModuleNotFoundError, OSError) as error:
        print(f"feedline doctor: {printable(str(error))}", file=sys.stderr)
        return 1
    return 0
