"""How a group's keeper is started: as a bare interpreter that loads the native module and nothing else."""

import sys

from . import _native

_PROGRAM = """\
import sys
from importlib.machinery import ExtensionFileLoader, ModuleSpec
loader = ExtensionFileLoader("_native", sys.argv[1])
module = loader.create_module(ModuleSpec("_native", loader, origin=loader.path))
loader.exec_module(module)
module.run_keeper()
"""


def set_command() -> None:
    # A frozen or embedding program has no interpreter to start, so its keeper is a thread.
    if sys.executable and not getattr(sys, "frozen", False):
        _native.set_keeper_command([sys.executable, "-I", "-S", "-c", _PROGRAM, _native.__file__, "tensorferry-keeper"])
