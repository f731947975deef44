"""Under a low `ulimit -u`, which binds only a user who is not root."""

import os
import sys

import pytest

from tests.engine.support import run_script

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or os.geteuid() != 0, reason="needs root, to become a user of its own"
)

SCRIPT = """
    import ctypes, multiprocessing, os, resource, sys, time, warnings
    import feedline, psutil
    from tests.engine.support import Items, flat

    def run(room, seconds, options):
        # This process may start `room` more processes and threads.
        os.setuid(2_000_000 + os.getpid())
        ctypes.CDLL(None).prctl(4, 1, 0, 0, 0)  # Dumpable again, as a user's own process is.
        limit = psutil.Process().num_threads() + room
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
        dataset = Items(2000, lambda index: seconds and time.sleep(seconds) or index)
        try:
            print(flat(feedline.DataLoader(dataset, 4, **options)) == list(range(2000)))
        except (OSError, RuntimeError) as error:
            print(f"`ulimit -u` is {limit}" in str(error) and "named" or error)

    sys.stderr = sys.stdout
    multiprocessing.set_start_method("fork")
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    warnings.filterwarnings("ignore", "This DataLoader will create")
    list(feedline.DataLoader(range(8), num_workers="auto", threads=2))  # It imports what it needs.
    import multiprocessing.popen_fork
    process = multiprocessing.Process(target=run, args=eval(sys.argv[1]))
    process.start(), process.join()
"""


@pytest.mark.parametrize(
    ("room", "seconds", "options", "outcome"),
    [
        (2, 0, {"num_workers": 4}, "named"),
        (2, 0, {"num_workers": 4, "seed": 0}, "named"),
        (0, 0, {"num_workers": "auto"}, "named"),
        (3, 0.001, {"num_workers": 1, "threads": 8}, "named"),
        (2, 0, {"num_workers": 2}, "True"),
        (4, 0, {"num_workers": 2, "seed": 0}, "True"),  # 3 suffice with Python 3.11.
        (20, 0.02, {"num_workers": "auto"}, "True"),
    ],
    ids=str,
)
def test_loading_goes_on_or_the_error_names_the_limit(tmp_path, room, seconds, options, outcome):
    assert run_script(tmp_path, SCRIPT, (room, seconds, options)) == f"{outcome}\n"
