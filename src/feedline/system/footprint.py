"""How much memory some processes hold between them."""

import contextlib
import re
from pathlib import Path

import psutil

# Mapped files are left out: they belong to the page cache, and other programs map them too.
_OWN_SHARE = re.compile(r"^Pss_(?:Anon|Shmem): +(\d+) kB", re.MULTILINE)


def _share(process: psutil.Process) -> int:
    with contextlib.suppress(OSError):
        if shares := _OWN_SHARE.findall(Path(f"/proc/{process.pid}/smaps_rollup").read_text()):
            return sum(map(int, shares)) * 1024
    with contextlib.suppress(psutil.Error):
        return int(process.memory_full_info().uss)
    return 0


def footprint(processes: list[psutil.Process]) -> int:
    """In bytes. On Linux a page that they share counts once, and elsewhere not at all."""
    return sum(map(_share, processes))
