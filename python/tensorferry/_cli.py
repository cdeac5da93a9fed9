"""The `tensorferry` command."""

import argparse
import sys


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(prog="tensorferry", description="Moves tensors between processes and GPUs.")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="train a small model with PyTorch's DataLoader and with ours")
    demo.add_argument("--epochs", type=_positive, default=30)
    demo.add_argument("--workers", type=_positive, default=2)
    arguments = parser.parse_args()
    try:
        from . import _demo
    except ModuleNotFoundError as error:
        sys.exit(f"The demo needs {error.name}. Install it with: pip install 'tensorferry[demo]'")
    try:
        _demo.run(arguments.epochs, arguments.workers)
    except KeyboardInterrupt:
        sys.exit(130)
