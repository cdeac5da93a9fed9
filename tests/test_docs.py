"""The Python in the manual runs, each page as one program, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from helpers import ON_LOOPBACK, PATIENCE

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCKS = {page: re.findall(r"```python(.*?)\n(.*?)```", page.read_text("utf-8"), re.DOTALL) for page in PAGES}
OUTPUTS = {"README": ["tensor(1000000.)", *["torch.Size([250, 3, 32, 32])"] * 4]}


def marks(page):
    on_gpu = [code for note, code in BLOCKS[page] if note == " gpu"]
    return [pytest.mark.gpu] * bool(on_gpu) + [pytest.mark.aliasing] * any("mem_pool" in code for code in on_gpu)


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=marks(page), id=page.stem) for page in PAGES if BLOCKS[page]]
)
def test_the_code_runs(page, tmp_path):
    # The run gets a publication's name of its own, and a file in place of torchrun.
    source = "\n".join(code for _, code in BLOCKS[page]).replace('"policy"', repr(str(tmp_path)))
    source = source.replace('("gloo")', '("gloo", store=dist.FileStore("ranks", 1), rank=0, world_size=1)')
    (script := tmp_path / "example.py").write_text(source, "utf-8")
    options = {"cwd": tmp_path, "env": os.environ | ON_LOOPBACK, "timeout": PATIENCE}
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stderr
    assert page.stem not in OUTPUTS or result.stdout.splitlines() == OUTPUTS[page.stem]


def test_every_link_leads_to_a_file_and_a_heading():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
            target = page.parent / (path or page.name)
            assert target.exists(), (page.name, path)
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings], (
                    page.name,
                    anchor,
                )
