import re
import subprocess
import sys
from pathlib import Path

from helpers import PATIENCE


def test_the_example_runs(tmp_path):
    readme = (Path(__file__).parent.parent / "README.md").read_text("utf-8")
    (script := tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1])
    output = subprocess.run(
        [sys.executable, script], capture_output=True, text=True, check=True, timeout=PATIENCE
    ).stdout
    assert output.splitlines() == ["tensor(1000000.)", *["torch.Size([250, 3, 32, 32])"] * 4]
