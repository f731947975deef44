"""Linux as it differs between Pythons and kernels."""

import os
import sys

import pytest

from tests.engine.support import run_script

if sys.platform != "linux" or os.environ.get("FEEDLINE_PORTABLE"):
    pytest.skip("needs the Linux path", allow_module_level=True)

from feedline.system import linux


def test_a_python_without_memfd_create_still_gets_unnamed_memory(tmp_path):
    source = """
        import os
        vars(os).pop("memfd_create", None)  # As under conda.
        import feedline
        from feedline.system.notices import post_once
        from feedline.system.segment import create_segment

        segment = create_segment()
        print(os.readlink(segment.address[0]), os.get_inheritable(segment.fd))
        print([post_once(str(os.getpid()), notice, segment) for notice in (b"first", b"second")])
    """
    assert run_script(tmp_path, source) == "/memfd:feedline (deleted) False\n[None, b'first']\n"


def test_a_quota_whose_controllers_are_listed_in_another_order(tmp_path, monkeypatch):
    folder = tmp_path / "cpu,cpuacct"
    (folder / "job").mkdir(parents=True)
    (folder / "job/cpu.cfs_quota_us").write_text("50000\n")
    (folder / "job/cpu.cfs_period_us").write_text("100000\n")
    (tmp_path / "cpu").symlink_to(folder)
    (tmp_path / "membership").write_text("3:cpuacct,cpu:/job\n")
    monkeypatch.setattr(linux, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(linux, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    assert linux.usable_cores() == 0.5
