"""Every example runs, and checks its own result."""

import subprocess
import sys
from pathlib import Path

import pytest

from helpers import PATIENCE, SIMULATOR, WINDOWS

CAMERA = Path(SIMULATOR).parent / "examples" / ("camera.exe" if WINDOWS else "camera")


@pytest.mark.parametrize(
    "example", sorted((Path(__file__).parent.parent / "examples").glob("*.py")), ids=lambda path: path.stem
)
def test_example(example):
    command = [sys.executable, example, *[CAMERA] * (example.stem == "rust_to_python")]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.returncode == 0 and result.stdout and not result.stderr, result.stdout + result.stderr
