"""A Rust producer and a Python consumer. The producer is `crates/tensorferry/examples/camera.rs`.

python examples/rust_to_python.py [the built producer]
"""

import os
import subprocess
import sys
from pathlib import Path

import tensorferry as ferry

if __name__ == "__main__":
    command = sys.argv[1:] or ["cargo", "run", "--quiet", "--package", "tensorferry", "--example", "camera"]
    name = f"camera-{os.getpid()}"
    with subprocess.Popen([*command, name], stdin=subprocess.PIPE, cwd=Path(__file__).parent):
        camera, version = ferry.attach(name, timeout=300), 0
        for _ in range(20):
            version, frame = camera.wait(newer_than=version)
            pixels = frame["pixels"].numpy()
            assert (pixels == frame["number"] % 256).all()
    print(f"read 20 frames of shape {pixels.shape}, up to number {frame['number']}")
