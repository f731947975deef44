"""The engine without Linux's own calls."""

import os
import subprocess
import sys

import pytest

from tests.engine.support import ROOT

CHOSEN = [
    "test_kept_batches.py::test_what_is_kept_never_changes",
    "test_kept_batches.py::test_a_forked_child_and_its_parent_keep_their_own_batch",
    "test_matches_torch.py::test_many_batches_to_a_message",
    "test_recovery.py::test_a_dead_worker_is_replaced_and_its_work_redone[0.004-fork]",
    "test_seeded.py::test_any_number_of_workers_gives_the_same[shared batches]",
    "../workers/test_shipping.py::test_open_files_read_as_in_one_process",
    "../workers/test_shipping.py::test_workers_see_each_epochs_dataset[forkserver]",
    "../workers/test_fresh_workers.py::test_each_epoch_imports_the_users_code_afresh[forkserver]",
    "../workers/test_fresh_workers.py::test_a_clean_process_that_died_is_replaced",
    "test_lifetime.py::test_each_way_to_stop_is_quick_and_leaves_nothing[forkserver-matching]",
    "test_lifetime.py::test_each_way_to_stop_is_quick_and_leaves_nothing[fork-seeded]",
]


@pytest.mark.timeout(300)
def test_the_portable_path(tmp_path):
    command = [sys.executable, "-m", "pytest", "-q", *(f"tests/engine/{name}" for name in CHOSEN)]
    environment = os.environ | {"FEEDLINE_PORTABLE": "1", "TMPDIR": str(tmp_path)}
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    assert not list(tmp_path.glob("feedline-*"))
