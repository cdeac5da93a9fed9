"""What only Windows needs: the pipe's security, jobs, console events and handles."""

import _winapi
import ctypes
import os
import pickle
import subprocess
import sys
import threading
from ctypes import byref

import pytest

import on_windows
import tensorferry as ferry
from helpers import (
    PATIENCE,
    SPAWN,
    eventually,
    finish,
    has_ended,
    keeper_address,
    keeper_pid,
    kill,
    program,
    run,
    start,
)
from on_windows import OWN_CONSOLE, connect, door_of, open_handles, press_ctrl_c, security, this_user
from tensorferry import _helpers
from tensorferry._os import system

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}


def test_the_keepers_pipe_belongs_to_this_user_and_admits_nobody_else():
    kernel_object, owner_and_rules, descriptor, text = 6, 1 | 4, ctypes.c_void_p(), ctypes.c_wchar_p()
    with connect(keeper_address()) as link:
        assert (
            security.GetSecurityInfo(link.fileno(), kernel_object, owner_and_rules, *[None] * 4, byref(descriptor)) == 0
        )
    assert security.ConvertSecurityDescriptorToStringSecurityDescriptorW(
        descriptor, 1, owner_and_rules, byref(text), None
    )
    owner, _, rules = text.value.partition("D:")
    (rule,) = rules.split("(")[1:]
    assert owner == f"O:{this_user()}" and rule.startswith("A;") and rule.endswith(f";{this_user()})")


def test_a_pipe_with_another_owner_is_refused():
    name, administrators = os.urandom(16), "S-1-5-32-544"
    try:
        serve = on_windows.false_keeper(door_of(name[::-1].hex()), b"", owner=administrators)
    except OSError:
        pytest.skip("only an administrator can give a pipe another owner")
    threading.Thread(target=serve).start()
    with pytest.raises(PermissionError, match=f"belongs to user {administrators}"):
        ferry._native.open_ticket(f"04{name.hex()}{'00' * 16}02")


def test_a_dead_keepers_pipe_hangs_no_newcomer_while_a_member_still_has_it_open():
    run("""
        import pickle, pytest
        ticket, keeper = pickle.dumps(q := ferry.Queue()), keeper_pid(q)
        kill(keeper)
        eventually(lambda: has_ended(keeper))
        assert exit_code(in_child(lambda: pytest.raises(ferry.HandleExpired, pickle.loads, ticket))) == 0
    """)


def test_the_keeper_holds_no_pipe_or_folder_of_the_users_and_nothing_remains_after_a_kill(tmp_path):
    source = """
        q = ferry.Queue()
        q.put(bytes(50 << 20))
        print(keeper_pid(q), keeper_address(q), __import__("pickle").dumps(q).hex(), flush=True)
        time.sleep(PATIENCE)
    """
    (folder := tmp_path / "work").mkdir()
    with subprocess.Popen(program(source), cwd=folder, env=os.environ | {"TMP": str(folder)}, **PIPES) as founder:
        keeper, address, ticket = founder.stdout.readline().split()
        with connect(address):
            founder.kill()
            # A caller keeps the keeper alive.
            assert founder.communicate(timeout=PATIENCE) == ("", "") and not has_ended(int(keeper))
            folder.rmdir()
            assert on_windows.resident(int(keeper)) > 0
    eventually(lambda: has_ended(int(keeper)))
    with pytest.raises(ConnectionRefusedError):
        connect(address)
    with pytest.raises(ferry.HandleExpired, match="group has ended"):
        pickle.loads(bytes.fromhex(ticket))


def send_a_tensor(q, tensor):
    q.put([tensor, bytes(1 << 20)])


def test_children_and_segments_leave_no_handle_here_or_in_the_keeper():
    q, keeper = ferry.Queue(), keeper_pid()

    def cycle():
        finish(child := start(send_a_tensor, q, ferry.empty(70 << 20, "uint8"), context=SPAWN))
        child.close()
        q.get_nowait()
        ferry.trim()

    cycle()
    ours, keepers, members = open_handles(os.getpid()), open_handles(keeper), ferry.stats()["members"]
    for _ in range(4):
        cycle()
    eventually(lambda: open_handles(os.getpid()) <= ours and open_handles(keeper) <= keepers)
    assert ours > 0 and ferry.stats()["members"] <= members


def test_a_launcher_does_not_start_our_helpers(monkeypatch):
    base = sys._base_executable
    monkeypatch.setattr(sys, "executable", r"C:\project\.venv\Scripts\python.exe")
    command = _helpers.command("print(native.is_initialised())")
    assert command[0] == base and subprocess.run(command, check=True, **PIPES).stdout == "False\n"


# Its workers say who they are, and stay in the state that is asked for.
TRAINER = """
import os, sys, time
sys.modules["torch"] = None
import tensorferry as ferry

def stay(state):
    if state == sys.argv[1]:
        os.write(1, b"%d\\n" % os.getpid())
        time.sleep(120)

if __name__ == "__main__":
    try:
        list(ferry.DataLoader(range(4), num_workers=min(os.cpu_count(), 2), collate_fn=lambda _: stay("fetching")))
    except KeyboardInterrupt:
        print("interrupted")
else:
    stay("importing")
"""


@pytest.mark.parametrize(("state", "ending"), [("importing", "kill"), ("importing", "ctrl-c"), ("fetching", "kill")])
def test_workers_end_silently_with_their_trainer_even_while_they_start(state, ending, tmp_path):
    (script := tmp_path / "train.py").write_text(TRAINER)
    with subprocess.Popen([sys.executable, script, state], **OWN_CONSOLE, **PIPES) as trainer:
        try:
            workers = [int(trainer.stdout.readline()) for _ in range(min(os.cpu_count(), 2))]
            kill(trainer.pid) if ending == "kill" else press_ctrl_c(trainer.pid)
            assert trainer.communicate(timeout=30) == ("" if ending == "kill" else "interrupted\n", "")
        finally:
            trainer.kill()
    eventually(lambda: all(map(has_ended, workers)))


def test_ctrl_c_waits_until_a_worker_has_been_started():
    run("""
        import _winapi, pytest, signal
        from tensorferry._os import system
        create, steps = _winapi.CreateProcess, []
        with pytest.raises(KeyboardInterrupt), system.starting_worker("spawn"):
            signal.raise_signal(signal.SIGINT)
            steps.append("started")
        assert steps and _winapi.CreateProcess is create and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    """)


def test_a_timeout_shows_a_worker_that_sleeps_and_a_crash_is_named():
    run("""
        sys.modules["torch"] = None
        import _winapi, pytest

        def dozing(samples):
            time.sleep(PATIENCE * samples[0])

        batches = iter(loader := ferry.DataLoader(range(2), num_workers=1, collate_fn=dozing, timeout=PATIENCE))
        next(batches)
        batches.settings.timeout = 0.5
        with pytest.raises(RuntimeError, match=r"(?s)timed out.*indices \\[1\\].*in dozing"):
            next(batches)
        crash = lambda _: _winapi.TerminateProcess(_winapi.GetCurrentProcess(), 0xC0000005)
        with pytest.raises(RuntimeError, match=r"status 0xC0000005 \\(an access violation\\)"):
            list(ferry.DataLoader(range(1), num_workers=1, collate_fn=crash))
    """)


def test_stacks_that_nobody_reads_never_block_a_worker():
    line, written = system.StackLine(), []
    write = lambda: written.extend(_winapi.WriteFile(line.far[0].fileno(), bytes(1 << 16))[0] for _ in range(40))  # noqa: E731
    (writer := threading.Thread(target=write, daemon=True)).start()
    writer.join(20)
    assert len(written) == 40 and written[0] > written[-1] and line.read(0)
