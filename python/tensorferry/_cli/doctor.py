"""`tensorferry doctor`: what a bug report needs to know of this machine."""

import importlib.metadata
import os
import platform
import sys
from typing import Any

from .. import _native
from .._errors import CudaError
from . import selftest
from .report import size

_PACKAGES = ("tensorferry", "torch", "numpy", "jax")
_VARIABLES = ("TENSORFERRY_", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "PYTORCH_CUDA_ALLOC", "PYTORCH_ALLOC")


def _versions() -> dict[str, str]:
    found = {name: next(iter(importlib.metadata.distributions(name=name)), None) for name in _PACKAGES}
    return {"python": platform.python_version()} | {name: each.version for name, each in found.items() if each}


def _self_test(device: str) -> str:
    try:
        fault = selftest.run(device)
    except (OSError, MemoryError, RuntimeError, ValueError) as error:
        fault = str(error)
    return "passed" if fault is None else f"failed: {fault}"


def _gpu(index: int, is_asked_for: bool) -> dict[str, Any]:
    """`transport` is what a queue starts with, and `sharing` whether tensors can be aliased."""
    report = {"index": index} | _native.describe_gpu(index, False)
    if is_asked_for:
        tested = _native.describe_gpu(index, True)
        report |= {"sharing": tested["transport"] == "shared", "sharing_reason": tested["reason"]}
        report["self_test"] = _self_test(f"cuda:{index}")
    return report


def examine(asked_for: list[int] | None) -> dict[str, Any]:
    """Describes the machine, and tests the host and the GPUs asked for. This process gets no CUDA context."""
    is_wsl = _native.distrusts_cuda_ipc() and platform.system() == "Linux"
    report: dict[str, Any] = {
        "platform": {
            "system": "WSL2" if is_wsl else platform.system(),
            "description": platform.platform(),
            "cores": os.cpu_count(),
        },
        "versions": _versions(),
        "environment": {name: value for name, value in sorted(os.environ.items()) if name.startswith(_VARIABLES)},
        "limits": dict(_native.limits()),
        "self_test": _self_test("cpu"),
        "driver": {"cuda_version": None, "error": None},
        "gpus": [],
        "problems": [],
    }
    if report["self_test"] == "passed":
        report["limits"]["budget_bytes"] = _native.stats()["host_bytes_budget"]
    try:
        version = _native.driver_version()
        report["driver"]["cuda_version"] = f"{version // 1000}.{version % 1000 // 10}"
        report["gpus"] = [
            _gpu(index, index in ([0] if asked_for is None else asked_for)) for index in range(_native.device_count())
        ]
    except CudaError as error:
        report["driver"]["error"] = str(error)
    except ValueError as error:
        report["problems"].append(str(error))
    count = _native.device_count()
    report["problems"] += [
        f"there is no cuda:{index}: this process sees {count} GPU(s)" for index in asked_for or [] if index >= count
    ]
    tests = [each.get("self_test", "passed") for each in [report, *report["gpus"]]]
    return report | {"healthy": not report["problems"] and set(tests) == {"passed"}}


def as_text(report: dict[str, Any]) -> str:
    limits = (
        f"{name.removesuffix('_bytes').replace('_', ' ')} {size(value) if name.endswith('_bytes') else value}"
        for name, value in report["limits"].items()
    )
    rows = [
        ("Platform", "{system} ({description}), {cores} cores".format_map(report["platform"])),
        ("Versions", ", ".join(f"{name} {version}" for name, version in report["versions"].items())),
        ("Settings", ", ".join(f"{name}={value!a}" for name, value in report["environment"].items()) or "none"),
        ("Limits", ", ".join(limits)),
        ("Self-test", report["self_test"]),
        ("Driver", report["driver"]["error"] or f"CUDA {report['driver']['cuda_version']}"),
    ]
    for gpu in report["gpus"]:
        rows += [(f"cuda:{gpu['index']}", f"{gpu['name']}, {size(gpu['bytes'])}, {gpu['uuid']}")]
        rows += [("  transport", f"{gpu['transport']}: {gpu['reason']}")]
        if "self_test" in gpu:
            rows += [("  sharing", f"{'yes' if gpu['sharing'] else 'no'}: {gpu['sharing_reason']}")]
        rows += [("  self-test", gpu.get("self_test", f"not run; ask for it with --gpu {gpu['index']}"))]
    rows += [("Problem", problem) for problem in report["problems"]]
    text = "\n".join(f"{label:<13}{value}" for label, value in rows)
    # A console or a pipe on Windows may not take the system's own messages.
    return text.encode(sys.stdout.encoding, "backslashreplace").decode(sys.stdout.encoding)
