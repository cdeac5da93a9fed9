"""`tensorferry top`: this user's groups, and who holds their memory."""

import os
import shutil
import sys
import time
from collections.abc import Iterator
from typing import Any

from .. import _native
from .report import size

_HOME_AND_CLEAR = "\x1b[H\x1b[J"


def _row(holder: str, holdings: dict[str, Any], note: str = "") -> str:
    on_gpus = sum(holdings["device_bytes"].values())
    return f"  {holder:<22}{size(holdings['host_bytes']):>12}{size(on_gpus):>12}  {note}".rstrip()


def _weight(holdings: dict[str, Any]) -> int:
    return -int(holdings["host_bytes"] + sum(holdings["device_bytes"].values()))


def _lines(group: dict[str, Any]) -> Iterator[str]:
    yield f"{'Group ' + group['name'][:8]:<24}{'Host':>12}{'GPU':>12}"
    if group["error"]:
        yield f"  Its keeper does not answer: {group['error']}"
        return
    yield _row("in use", group["in_use"], f"budget {size(group['host_bytes_budget'])}")
    yield _row("reserved", group["reserved"])
    for member in sorted(group["members"], key=_weight):
        yield _row(f"process {member['pid']}", member)
    for queue in sorted(group["queues"], key=lambda queue: (_weight(queue), -queue["depth"])):
        depth = f"{queue['depth']}/{queue['maxsize']}" if queue["maxsize"] else queue["depth"]
        pids = " ".join(map(str, queue["pids"][:8])) + " ..." * (len(queue["pids"]) > 8)
        yield _row(f"queue {queue['id']}", queue, f"depth {depth}, open in {pids or 'no process'}")
    if _weight(group["unopened_pickles"]):
        yield _row("unopened pickles", group["unopened_pickles"])


def as_text(groups: list[dict[str, Any]]) -> str:
    texts = ["\n".join(_lines(group)) for group in groups]
    return "\n\n".join(texts) or "No process of this user has a tensorferry group."


def watch(seconds: float) -> None:
    """Redraws a terminal until Ctrl-C. Anything else gets one report."""
    # On Windows, running any command has the console take escape sequences from then on.
    os.system("")
    while sys.stdout.isatty():
        lines, room = as_text(_native.survey()).splitlines(), shutil.get_terminal_size().lines - 2
        if len(lines) > room + 1:
            lines[room:] = [f"... and {len(lines) - room} more lines; --json has all"]
        print(_HOME_AND_CLEAR + "\n".join(lines), flush=True)
        time.sleep(seconds)
    print(as_text(_native.survey()))
