"""Our helper processes: bare interpreters that load the native module and nothing else."""

import sys

from . import _native
from ._os import system

_PRELUDE = """\
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
loader = ExtensionFileLoader("_native", sys.argv[1])
native = loader.create_module(ModuleSpec("_native", loader, origin=loader.path))
loader.exec_module(native)
"""


def command(statement: str) -> list[str]:
    """The command that runs `statement`, with the module as `native`. A frozen program has none."""
    if not system.interpreter() or getattr(sys, "frozen", False):
        return []
    return [system.interpreter(), "-I", "-S", "-c", _PRELUDE + statement, _native.__file__]
