"""Runs each workload beside its peers, checks the data, and writes a table and a chart.

cpu and gpu are the workloads that have targets. sweep is what nobody tuned for.
"""

import argparse
import json
import platform
import resource
from pathlib import Path

import torch

from . import loaders, queues, report, sweep, weights

SUITES = {
    "cpu": [*queues.ON_CPU, *loaders.ON_CPU],
    "gpu": [*queues.ON_GPU, *weights.ON_GPU, *loaders.ON_GPU],
    "sweep": sweep.ALL,
}


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", metavar="{cpu,gpu,sweep}", help="none: only redraw from --out")
    parser.add_argument("--only", nargs="+", default=[""], help="the workloads whose names contain any of these")
    parser.add_argument("--rounds", type=int, default=7, help="after one that warms up")
    parser.add_argument("--out", type=Path, default=Path("target/benchmarks"), help="results here are updated")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - SUITES.keys():
        parser.error(f"there is no suite {unknown.pop()!r}")
    # PyTorch keeps a descriptor for each tensor that it has sent.
    resource.setrlimit(resource.RLIMIT_NOFILE, [resource.getrlimit(resource.RLIMIT_NOFILE)[1]] * 2)
    torch.set_num_threads(1)
    arguments.out.mkdir(parents=True, exist_ok=True)
    for suite in arguments.suites:
        path = arguments.out / f"{suite}.json"
        rows = json.loads(path.read_text()) if path.exists() else {}
        machine = torch.cuda.get_device_name() if suite == "gpu" else platform.machine()
        for workload in SUITES[suite]:
            if any(part in workload.name for part in arguments.only):
                rows[workload.name] = workload.race(arguments.rounds) | {"machine": machine, "torch": torch.__version__}
                print(report.summary(workload.name, rows[workload.name]), flush=True)
                ordered = {each.name: rows[each.name] for each in SUITES[suite] if each.name in rows}
                path.write_text(json.dumps(ordered, indent=1) + "\n")
    report.write(arguments.out)


if __name__ == "__main__":
    main()
