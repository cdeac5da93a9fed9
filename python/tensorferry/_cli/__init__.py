"""The `tensorferry` command. It sits above the rest of the package, which imports nothing from here."""

import argparse
import json
import sys

from .. import _native


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def _index(text: str) -> int:
    if not text.removeprefix("cuda:").isdecimal() or len(text) > 12:
        raise argparse.ArgumentTypeError(f"{text!r} is not the index of a GPU")
    return int(text.removeprefix("cuda:"))


def _demo(arguments: argparse.Namespace) -> None:
    try:
        from . import demo
    except ModuleNotFoundError as error:
        sys.exit(f"The demo needs {error.name}. Install it with: pip install 'tensorferry[demo]'")
    demo.run(arguments.epochs, arguments.workers)


def _doctor(arguments: argparse.Namespace) -> None:
    from . import doctor

    report = doctor.examine(arguments.gpu)
    print(json.dumps(report, indent=2) if arguments.json else doctor.as_text(report))
    sys.exit(not report["healthy"])


def _top(arguments: argparse.Namespace) -> None:
    from . import top

    if arguments.json:
        print(json.dumps({"groups": _native.survey()}, indent=2))
    else:
        top.watch(arguments.seconds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tensorferry", description="Moves tensors between processes and GPUs.")
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train a small model with PyTorch's DataLoader and with ours")
    demo.add_argument("--epochs", type=_positive, default=30)
    demo.add_argument("--workers", type=_positive, default=2)
    demo.set_defaults(run=_demo)

    doctor = commands.add_parser("doctor", help="describe this machine, and test it with two processes")
    doctor.add_argument("--gpu", type=_index, nargs="*", action="extend", help="the GPUs to test (default: the first)")
    doctor.add_argument("--json", action="store_true")
    doctor.set_defaults(run=_doctor)

    top = commands.add_parser("top", help="show this user's groups, and who holds their memory")
    top.add_argument("--seconds", type=_positive, default=1, help="between two redraws")
    top.add_argument("--json", action="store_true", help="print one report")
    top.set_defaults(run=_top)

    arguments = parser.parse_args()
    try:
        arguments.run(arguments)
    except KeyboardInterrupt:
        sys.exit(130)
