"""`distributed.broadcast` under torchrun, with two launchers on loopback standing for two machines."""

import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from helpers import PATIENCE, WINDOWS


@pytest.mark.parametrize(
    ("backend", "device", "ranks"),
    [
        ("gloo", "cpu", 2),
        pytest.param("gloo", "cuda", 2, marks=pytest.mark.gpu),
        # NCCL takes two ranks on one GPU only if it believes them to be on two hosts.
        pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
    ],
)
def test_all_ranks_get_the_tree_and_each_machine_holds_it_once(backend, device, ranks):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = {"USE_LIBUV": "0"} if WINDOWS else {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    environment |= {"OMP_NUM_THREADS": "1", "NCCL_IB_DISABLE": "1"}

    def launch(machine):
        options = (
            f"--nnodes 2 --node-rank {machine} --nproc-per-node {ranks} --master-addr 127.0.0.1 --master-port {port}"
        )
        command = [sys.executable, "-m", "torch.distributed.run", *options.split(), "--local-addr", "127.0.0.1"]
        command += [Path(__file__).with_name("ranks.py"), backend, device]
        variables = os.environ | environment | {"NCCL_HOSTID": f"machine{machine}"}
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    with ExitStack() as cleanup:
        launchers = [launch(machine) for machine in range(2)]
        for launcher in launchers:
            cleanup.callback(launcher.terminate)
        output = "".join(launcher.communicate(timeout=PATIENCE)[0] for launcher in launchers)
    assert all(f"rank {rank} passed" in output for rank in range(2 * ranks)), output
    assert [launcher.returncode for launcher in launchers] == [0, 0]
