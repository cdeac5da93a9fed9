"""Datasets under spawn, and memory under fork."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

import tensorferry as ferry
from helpers import PATIENCE, echo_process, run

SCRIPT = """
import collections, ctypes, dataclasses, enum, multiprocessing, os, threading
import numpy as np, torch
import tensorferry as ferry

Split = enum.Enum("Split", "train test")

class Outer:
    pass

# The type now belongs to this module, and not to `multiprocessing`.
ctypes.c_short * 3

def is_training(split):
    return split is Split.train

def main():
    @dataclasses.dataclass
    class Batch:
        rows: list

    class Broken(Exception):
        pass

    class Data(Outer):
        pickled = 0

        def __init__(self):
            self.tensor, self.borrowed = torch.zeros(4), torch.from_numpy(np.zeros(4))
            self.array, self.shared = np.zeros(1 << 22), ferry.share(np.zeros(4))
            self.counter, self.raw = spawn.Value("i", 0), spawn.RawArray("i", 4)
            self.spot, self.own_spot = spawn.RawArray("h", 3), ctypes.c_short()
            self.names, self.transform = ferry.SharedList(Name(name, Split.train) for name in "abcd"), lambda index: 10 * index

        def __getstate__(self):
            Data.pickled += 1
            return vars(self)

        def __len__(self):
            return 5

        def __getitem__(self, index):
            if index == 4:
                raise Broken("no")
            self.tensor[index] = self.borrowed[index] = self.shared[index] = self.raw[index] = self.array[index] = 1
            self.spot[0] = self.own_spot.value = 7
            with self.counter.get_lock():
                self.counter.value += 1
            assert is_training(self.names[index].split)
            return self.transform(index), self.names[index].text, self.array[:4].tolist(), ferry.stats()["host_bytes_in_use"]

    spawn = multiprocessing.get_context("spawn")
    data, rows = Data(), []
    try:
        for batch in ferry.DataLoader(data, num_workers=2, collate_fn=Batch, multiprocessing_context=spawn):
            assert type(batch) is Batch
            rows += batch.rows
    except Broken:
        assert [row[:3] for row in rows] == [(0, "a", [1, 0, 0, 0]), (10, "b", [0, 1, 0, 0]), (20, "c", [1, 0, 1, 0]), (30, "d", [0, 1, 0, 1])]
        assert all(row[3] // data.array.nbytes == 1 for row in rows) and not data.array.any() and Data.pickled == 1
        assert data.tensor.all() and data.borrowed.all() and data.shared.all() and all(data.raw) and data.counter.value == 4
        assert (data.spot[0], data.own_spot.value) == (7, 0)
        print("as with PyTorch")

if __name__ == "__main__":
    Name = collections.namedtuple("Name", "text split")
    main()
"""


@pytest.mark.parametrize("kind", ["script", "notebook"])
def test_a_spawned_dataset_is_pickled_once_and_writes_behave_as_with_pytorch(kind, tmp_path):
    # A script's own classes go by name, so they may refer to what cannot be pickled.
    source = SCRIPT.replace("    pass\n", "    lock = threading.Lock()\n", kind == "script")
    (path := tmp_path / "train.py").write_text(source)
    command = [sys.executable, *([path] if kind == "script" else ["-c", source])]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    assert result.stdout == "as with PyTorch\n", result.stderr


def test_a_shared_list_is_a_read_only_sequence_stored_once():
    items = ["é", b"", None, {"a": [1.5]}, "x" * 100_000]
    shared = ferry.SharedList(iter(items))
    assert list(shared) == items and list(reversed(shared)) == items[::-1] and shared.index(None) == 2
    assert (shared[-2], shared[np.int64(0)], shared[::2], len(ferry.SharedList())) == (items[-2], "é", items[::2], 0)
    shared[3]["a"].clear()
    assert list(pickle.loads(pickle.dumps(shared))) == items
    for index, error in [(5, IndexError), (-6, IndexError), ("0", TypeError)]:
        with pytest.raises(error):
            shared[index]
    with pytest.raises(TypeError):
        shared[0] = 1
    before = ferry.stats()["host_bytes_in_use"]
    with echo_process() as echo:
        assert list(returned := echo(shared)) == items and ferry.stats()["host_bytes_in_use"] == before and returned


def test_rows_of_a_tensor_are_stored_without_the_rest_of_it():
    import torch

    rows = ferry.SharedList(torch.arange(40_000.0).view(200, 200))
    assert rows[3].tolist() == list(range(600, 800)) and ferry.stats()["host_bytes_in_use"] < 400_000


@pytest.mark.alone
@pytest.mark.posix("fork")
@pytest.mark.parametrize(("container", "is_flat"), [("ferry.SharedList", True), ("list", False)])
def test_a_shared_list_keeps_forked_workers_memory_flat(container, is_flat):
    growth = run(f"""
        import psutil, torch
        names = {container}(f"images/train/class_{{index % 1000:04}}/{{index:09}}.jpeg" for index in range(1_000_000))
        loader = ferry.DataLoader(names, batch_size=1000, shuffle=True, num_workers=4)
        total = lambda: sum(each.memory_full_info().pss for each in [psutil.Process(), *psutil.Process().children()])
        # Just before the end, where the sampler frees its indices and would hide any growth.
        sizes = [total() for index, _ in enumerate(loader) if index in (0, len(loader) - 20)]
        print(sizes[1] / sizes[0] - 1)
    """)
    assert (float(growth) < 0.05) == is_flat, growth
