"""`tensorferry top`."""

import json
import os
import pickle
import select
import signal
import subprocess
import sys

import numpy as np
import pytest

import tensorferry as ferry
from helpers import PATIENCE, eventually, exit_code, in_child, keeper_address, simulated, system

TOP = [sys.executable, "-m", "tensorferry", "top"]
MIB = 1 << 20


def top(*arguments):
    return subprocess.run([*TOP, *arguments], capture_output=True, text=True, check=True, timeout=PATIENCE).stdout


def group_at(address):
    (group,) = (group for group in json.loads(top("--json"))["groups"] if group["name"] in address)
    return group


@simulated()
def test_it_shows_members_queues_and_memory_by_holder_even_while_the_lock_is_held():
    q, orders = ferry.Queue(5), ferry.Queue()

    def member(parent=os.getpid()):  # noqa: B008
        ferry._native.die_with(parent)
        held = ferry.empty(3 * MIB, "uint8", "cuda:1"), ferry.empty(MIB, "uint8")
        orders.get()
        ferry._native.halt_at(1, True)
        return ferry.empty(1, "uint8"), held

    pid, address = in_child(member), keeper_address()
    eventually(lambda: ferry.stats()["host_bytes_in_use"] == MIB, PATIENCE)
    for _ in range(2):
        q.put(np.ones(2 * MIB, np.uint8))
    unopened = pickle.dumps(ferry.Queue())
    group = group_at(address)
    members, gpu = {each["pid"]: each for each in group["members"]}, "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"
    assert members.keys() == {pid, os.getpid()} and members[os.getpid()]["host_bytes"] == 0
    assert (members[pid]["host_bytes"], members[pid]["device_bytes"]) == (MIB, {gpu: 3 * MIB})
    (ours,) = (each for each in group["queues"] if each["maxsize"] == 5)
    assert (
        (ours["depth"], ours["host_bytes"]) == (2, 4 * MIB)
        and os.getpid() in ours["pids"]
        and len(group["queues"]) == 3
    )
    assert (
        group["in_use"]["device_bytes"] == {gpu: 3 * MIB}
        and group["reserved"]["host_bytes"] >= group["in_use"]["host_bytes"] > 5 * MIB
    )
    assert (
        any(line.split() == ["process", str(pid), "1.0", "MiB", "3.0", "MiB"] for line in top().splitlines())
        and unopened
    )

    orders.put("take the lock, and stop")
    assert system.comes_to_a_stop(pid) and len(group_at(address)["members"]) == 2
    system.kill(pid)
    exit_code(pid)
    eventually(lambda: len(group_at(address)["members"]) == 1)


@pytest.mark.posix("pseudo-terminals")
def test_a_terminal_is_redrawn_until_ctrl_c():
    q, (screen, terminal), text = ferry.Queue(7), os.openpty(), b""
    environment = os.environ | {"LINES": "100000"}
    with subprocess.Popen(TOP, stdout=terminal, stderr=terminal, env=environment) as process:
        for depth in (1, 2):
            q.put(depth)
            while f"depth {depth}/7".encode() not in text:
                assert select.select([screen], [], [], PATIENCE)[0]
                text += os.read(screen, 1 << 16)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and text.count(b"\x1b[H") >= 2
