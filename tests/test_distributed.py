"""`distributed.broadcast` under torchrun, with two launchers on loopback standing for two machines."""

import os
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest

from helpers import ON_LOOPBACK, PATIENCE, torchrun


@pytest.mark.parametrize(
    ("backend", "device", "ranks"),
    [
        ("gloo", "cpu", 2),
        pytest.param("gloo", "cuda", 2, marks=pytest.mark.gpu),
        # NCCL takes two ranks on one GPU only if it believes them to be on two hosts.
        pytest.param("nccl", "cuda", 1, marks=pytest.mark.gpu),
    ],
)
def test_all_ranks_get_the_tree_and_each_machine_holds_it_once(backend, device, ranks, tmp_path):
    def launch(machine):
        command = [*torchrun(tmp_path, ranks, machines=2), Path(__file__).with_name("ranks.py")]
        command += [backend, device, tmp_path / "ranks"]
        variables = os.environ | ON_LOOPBACK | {"OMP_NUM_THREADS": "1", "NCCL_HOSTID": f"machine{machine}"}
        return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)

    with ExitStack() as cleanup:
        launchers = [launch(machine) for machine in range(2)]
        for launcher in launchers:
            cleanup.callback(launcher.terminate)
        output = "".join(launcher.communicate(timeout=PATIENCE)[0] for launcher in launchers)
    assert all(f"rank {rank} passed" in output for rank in range(2 * ranks)), output
    assert [launcher.returncode for launcher in launchers] == [0, 0]
