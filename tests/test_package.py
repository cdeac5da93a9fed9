import subprocess
import sys

from helpers import run


def test_import_loads_no_array_library_no_driver_and_starts_nothing():
    run("""
        import psutil
        assert not {"torch", "numpy", "jax", "cupy"} & set(sys.modules)
        assert not system.is_loaded(system.DRIVER)
        assert ferry.stats()["members"] == 0 and psutil.Process().num_threads() == 1
    """)


def test_plain_messages_and_tensors_need_no_array_library():
    run("""
        sys.modules.update(torch=None, numpy=None)
        import decimal
        message = through_queue({"a": [1, decimal.Decimal(2)], "t": ferry.empty((2, 3), "int16")})
        assert message["a"] == [1, 2] and message["t"].shape == (2, 3) and message["t"].strides == (6, 2)
    """)


def test_a_receiver_imports_only_the_library_that_was_sent():
    run("""
        import numpy as np
        assert through_queue(np.arange(3)).tolist() == [0, 1, 2]
        assert "torch" not in sys.modules
    """)


def test_the_demo_reaches_the_same_accuracy_with_both_loaders():
    command = [sys.executable, "-m", "tensorferry", "demo", "--epochs", "6"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    rows = {line.split()[0]: line.split()[1:] for line in output.splitlines() if line}
    assert rows["PyTorch"][0] == rows["tensorferry"][0]
    assert float(rows["tensorferry"][0].rstrip("%")) > 85
