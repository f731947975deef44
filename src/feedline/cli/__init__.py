"""The `feedline` command."""

from __future__ import annotations

import argparse
import importlib.metadata
import signal
import sys
from collections.abc import Sequence

from feedline.cli.doctor import doctor_command
from feedline.cli.run import run_command

_COMMANDS = {
    "doctor": (doctor_command, "find out whether a loop waits for data, and what to change"),
    "run": (run_command, "run an unmodified script with Feedline's engine in every loader"),
}


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser("feedline")
    parser.add_argument(
        "--version", action="version", version=importlib.metadata.version("feedline")
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    # Each command parses the rest itself, since most of it may be a script's.
    command, _ = _COMMANDS[parser.parse_args(arguments[:1]).command]
    try:
        return command(arguments[1:])
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
