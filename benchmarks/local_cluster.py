"""A Ray cluster on this machine that contacts nothing outside it, for tests and benchmarks."""

import contextlib
import functools
import os
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]

_SETTINGS = {
    # Ray's mode for laptops: its address is the loopback one, and it binds to that. Otherwise it
    # finds its address by connecting a socket to a public DNS server.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    # Even then Ray posts one report, to say so. This is no URL, so that fails before any look-up.
    "RAY_USAGE_STATS_REPORT_URL": "nowhere",
    "RAY_DATA_USAGE_DISABLED": "1",
    # A stray call to Ray would otherwise start a cluster with the default settings.
    "RAY_ENABLE_AUTO_CONNECT": "0",
}
# A lost node is noticed within two seconds, where Ray's defaults allow fifteen and more.
_QUICK_HEALTH_CHECKS = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
}
_RAISE_LOOPBACK = ["sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


@functools.cache
def only_loopback():
    """A prefix that runs a command in a network namespace of its own; empty if none is allowed."""
    if shutil.which("unshare"):
        for options in (["--net"], ["--net", "--map-root-user"]):
            prefix = ["unshare", *options, *_RAISE_LOOPBACK]
            if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
                return prefix
    return []


@contextlib.contextmanager
def isolated_python(*arguments, **options):
    """A Python process in which `two_nodes` may be called. It ends with the block."""
    # Short, since the paths of Ray's sockets must fit in about a hundred bytes.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        # Without this file, Ray asks three clouds' metadata services which cloud it is in, even
        # with usage statistics and the dashboard turned off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        environment = {
            name: value
            for name, value in os.environ.items()
            if not (name.startswith("RAY_") or name.lower().endswith("_proxy"))
        }
        environment |= _SETTINGS | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "PYTHONPATH": str(ROOT),
            "PYTHONUSERBASE": site.getuserbase(),
        }
        command = [*only_loopback(), sys.executable, *map(str, arguments)]
        with subprocess.Popen(command, env=environment, cwd=ROOT, **options) as process:
            try:
                yield process
            finally:
                process.terminate()  # Ray stops the cluster on this signal.


def is_isolated():
    return all(os.environ.get(name) == value for name, value in _SETTINGS.items()) and (
        Path.home().joinpath("ray_bootstrap_config.yaml").exists()
    )


def add_node(cluster, cores, **options):
    # Naming the accelerators skips their detection, which on a TPU host reads cloud metadata.
    return cluster.add_node(
        num_cpus=cores,
        num_gpus=0,
        resources={"TPU": 0},
        node_ip_address="127.0.0.1",
        include_dashboard=False,
        **options,
    )


@contextlib.contextmanager
def two_nodes(head_cores, other_cores, quick_health_checks=False, **options):
    """Join a new cluster. Yields Ray's `Cluster`, and the node that this process is not on."""
    assert is_isolated(), "start this process with isolated_python"
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    try:
        config = _QUICK_HEALTH_CHECKS if quick_health_checks else {}
        add_node(cluster, head_cores, _system_config=config, no_monitor=True, **options)
        ray.init(address=cluster.address, _node_ip_address="127.0.0.1", logging_level="error")
        yield cluster, add_node(cluster, other_cores, **options)
    finally:
        ray.shutdown()
        cluster.shutdown()
