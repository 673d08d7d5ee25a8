"""Ranks on two machines, which are network namespaces that the test makes."""

import os
import shutil
import subprocess
import sys

import pytest

ADDRESSES = "10.0.0.1", "10.0.0.2"
RANK = """
import quipc
from quipc._devices.ranks import Ranks
try:
    ranks = Ranks(2)
    print(ranks.gather("meet", ranks.rank))
except quipc.Error as error:
    print(error)
"""


@pytest.fixture
def machines():
    names = [f"quipc-{os.getpid()}-{index}" for index in range(2)]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], check=False).returncode:
        pytest.skip("needs iproute2, and the right to make network namespaces")
    commands = [f"netns add {names[1]}", f"link add wire netns {names[0]} type veth peer name wire netns {names[1]}"]
    for name, address in zip(names, ADDRESSES, strict=True):
        commands += [
            f"-n {name} {rest}" for rest in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up")
        ]
    try:
        for command in commands:
            subprocess.run(["ip", *command.split()], check=True)
        yield names
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], check=False)


def meet(machines, **variables):
    """The first machine knows itself by a loopback address, as Debian's /etc/hosts has it."""
    shared = {name: value for name, value in os.environ.items() if name != "GLOO_SOCKET_IFNAME"}
    shared |= {"WORLD_SIZE": "2", "MASTER_PORT": "29500", **variables}
    processes = [
        subprocess.Popen(
            ["ip", "netns", "exec", machine, sys.executable, "-c", RANK],
            env=shared | {"RANK": str(rank), "MASTER_ADDR": master},
            stdout=subprocess.PIPE,
            text=True,
        )
        for rank, (machine, master) in enumerate(zip(machines, ("127.0.1.1", ADDRESSES[0]), strict=True))
    ]
    return [process.communicate(timeout=300)[0] for process in processes]


def test_ranks_on_two_machines_find_each_other(machines):
    assert [output.splitlines()[-1] for output in meet(machines, QUIPC_TIMEOUT="60")] == ["[0, 1]"] * 2


def test_ranks_that_cannot_connect_blame_the_network_and_no_rank(machines):
    for output in meet(machines, GLOO_SOCKET_IFNAME="lo", QUIPC_TIMEOUT="10"):
        assert "all 2 ranks are running, but Gloo cannot connect them" in output
        assert "GLOO_SOCKET_IFNAME=lo" in output
