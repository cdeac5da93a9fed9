"""What each rank of `test_distributed.py` runs."""

import os
import sys
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist

import tensorferry as ferry
from helpers import eventually
from tensorferry import distributed

backend, device, meeting = sys.argv[1:]
rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group(backend, store=dist.FileStore(meeting, size), rank=rank, world_size=size)
distributed._BUCKET_BYTES, received, plain_broadcast = 3 << 20, [], dist.broadcast
dist.broadcast = lambda bucket, *rest: (received.append(bucket.nbytes), plain_broadcast(bucket, *rest))


def make_tree():
    table = torch.arange(2 << 20, dtype=torch.int32, device=device).reshape(2048, 1024)
    small = [torch.full((number,), number, device=device) for number in range(300)]
    return {"table": table, "tied": table.T, "small": small, "host": np.arange(5), "step": 7}


def in_this_machines_groups():
    """The bytes in each group that this rank can see, by the group's name."""
    groups = [
        group for group in ferry._native.survey() if os.getpid() in [member["pid"] for member in group["members"]]
    ]
    return {
        group["name"]: group["in_use"]["host_bytes"] + sum(group["in_use"]["device_bytes"].values()) for group in groups
    }


expected = make_tree()
for src in (size - 1, 0):
    received.clear()
    tree = distributed.broadcast(make_tree() if rank == src else None, src)
    assert torch.equal(tree["tied"], expected["tied"]) and tree["tied"].data_ptr() == tree["table"].data_ptr()
    assert all(map(torch.equal, tree["small"], expected["small"])) and (tree["step"], tree["host"].sum()) == (7, 10)
    eventually(lambda: ferry.stats() and sum(in_this_machines_groups().values()) < 10 << 20)
    dist.all_gather_object(reports := [None] * size, (in_this_machines_groups(), received))
    copies = {name for groups, _ in reports for name, count in groups.items() if count > 8 << 20}
    transfers = [buckets for _, buckets in reports if buckets]
    # Staged tensors are each rank's own, and in no group.
    is_staged = device == "cuda" and os.environ.get("TENSORFERRY_CUDA_TRANSPORT") == "staged"
    assert len(copies) == (0 if is_staged else 2), copies
    assert len(transfers) == 2 and all(len(buckets) <= 4 and 8 << 20 < sum(buckets) < 9 << 20 for buckets in transfers)
    del tree

with pytest.raises(TypeError if rank == 1 else RuntimeError, match=r"cannot publish tree\['bad'\]"):
    distributed.broadcast({"bad": object()}, 1)
with pytest.raises(ValueError, match="src"):
    distributed.broadcast(1, size)
assert distributed.broadcast(rank, 1) == 1
world = weakref.ref(dist.group.WORLD)
dist.destroy_process_group()
assert world() is None and not distributed._groups
print(f"rank {rank} passed\n", end="")
