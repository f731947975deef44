"""Runs `on_cluster` in a process that cannot reach the network, and checks what needs no Ray."""

import importlib.util
import subprocess
import sys

import pytest

import feedline
from benchmarks.local_cluster import isolated_python
from tests.engine.support import Stream

needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")


@needs_ray
@pytest.mark.timeout(900)
def test_on_a_cluster_of_two_nodes():
    arguments = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "tests/cluster/on_cluster.py"]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with isolated_python(*arguments, **options) as process:
        output = process.communicate()[0]
    assert process.returncode == 0, output


def test_without_ray_the_error_says_how_to_get_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ImportError, match='"ray" extra'):
        iter(feedline.DataLoader(range(4), num_workers=1, cluster="ray"))


def test_what_cannot_run_on_a_cluster_is_refused_at_construction():
    with pytest.raises(ValueError, match="needs a map dataset"):
        feedline.DataLoader(Stream(4), num_workers=1, cluster="ray")
    with pytest.raises(ValueError, match="needs num_workers"):
        feedline.DataLoader(range(4), cluster="ray")
