"""Four ranks, each in a network namespace of its own, so that all they exchange crosses a link.

pytest -m slow tests/python/test_ranks_on_hosts.py    # as root, with iproute2
"""

import contextlib
import json
import os
import subprocess
import sys

import pytest
from test_ranks import MPIEXEC, RANKS, assert_matches_one_process, batches, finish  # noqa: F401

pytestmark = [pytest.mark.slow, pytest.mark.needs("Linux")]


def ip(command):
    return subprocess.run(["ip", *command.split()], check=True, capture_output=True, text=True).stdout


@pytest.fixture
def hosts():
    """The bridge has a namespace too, so the machine's own network is left alone."""
    switch, *names = (f"anfora-{os.getpid()}-{at}" for at in range(5))
    with contextlib.ExitStack() as stack:
        for name in [switch, *names]:
            ip(f"netns add {name}")
            stack.callback(ip, f"netns delete {name}")
        ip(f"-n {switch} link add switch up type bridge")
        for at, name in enumerate(names):
            ip(f"-n {switch} link add port{at} master switch up type veth peer name eth0 netns {name}")
            ip(f"-n {name} address add 10.0.0.{at + 1}/24 dev eth0")
            ip(f"-n {name} link set eth0 up")
            ip(f"-n {name} link set lo up")
        yield names
        for name in names:
            assert json.loads(ip(f"-n {name} -json -stats link show eth0"))[0]["stats64"]["tx"]["bytes"] > 1e7


def start(command, **variables):
    env = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def test_gloo(hosts):
    group = {
        "MASTER_ADDR": "10.0.0.1",
        "MASTER_PORT": "29500",
        "WORLD_SIZE": "4",
        "GLOO_SOCKET_IFNAME": "eth0",
    }
    jobs = [
        start(["ip", "netns", "exec", host, sys.executable, RANKS / "on_torch.py"], RANK=str(rank), **group)
        for rank, host in enumerate(hosts)
    ]
    assert all("is done" in finish(job) for job in jobs)


def test_mpi(hosts, tmp_path, batches):  # noqa: F811
    script = [sys.executable, RANKS / "on_mpi.py", tmp_path, "trains_in_shards"]
    ranks = [word for host in hosts for word in [":", "-n", "1", "ip", "netns", "exec", host, *script]]
    # MPICH would otherwise see one machine, and use shared memory.
    over_tcp = {"MPIR_CVAR_NOLOCAL": "1", "FI_PROVIDER": "tcp", "UCX_TLS": "tcp", "UCX_NET_DEVICES": "eth0"}
    finish(start([MPIEXEC, *ranks[1:]], **over_tcp))
    assert_matches_one_process(tmp_path, batches)
