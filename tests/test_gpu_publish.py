"""Publications on a real GPU. Run them with `TENSORFERRY_CUDA_TRANSPORT=staged` too."""

import os
import uuid

import pytest
import torch

import tensorferry as ferry
from helpers import PATIENCE, SPAWN, finish, run, start
from test_gpu_queue import delay

pytestmark = pytest.mark.gpu


def new_model():
    model = torch.nn.Sequential(
        torch.nn.Embedding(1000, 64), *(torch.nn.Linear(64, 64) for _ in range(20)), torch.nn.Linear(64, 1000)
    )
    model[-1].weight = model[0].weight
    return model.cuda()


def serve(name, answers):
    """Each answer is queued behind a delay, and its weights are dropped before it has run."""
    subscriber, version, model, side = ferry.attach(name, PATIENCE), 0, new_model(), torch.cuda.Stream()
    while version < 30:
        version, state = subscriber.wait(version, PATIENCE)
        assert state["0.weight"].data_ptr() == state["21.weight"].data_ptr() and model.load_state_dict(state)
        with torch.cuda.stream(side):
            delay(0.05)
            seen = torch.cat([tensor.flatten() for tensor in state.values()])
        del state
        answers.put(version)
        subscriber.latest()
        side.synchronize()
        assert seen.eq(version).all()


def test_a_reader_computes_with_whole_versions_while_the_writer_goes_on():
    name, model, answers = str(uuid.uuid4()), new_model(), ferry.Queue()

    def state(value):
        delay(0.01)
        return {key: tensor.fill_(value) for key, tensor in model.state_dict().items()}

    with torch.cuda.stream(torch.cuda.Stream()), ferry.publish(name, state(1)) as publisher:
        reader = start(serve, name, answers, context=SPAWN)
        while answers.get(timeout=PATIENCE) < 30:
            for _ in range(4):
                publisher.update(state(publisher.version + 1))
        finish(reader)


def scribble(name):
    weights = ferry.attach(name).latest()[1]
    with pytest.raises(RuntimeError, match="illegal memory access"):
        weights.zero_().sum().item()
    os._exit(0)


@pytest.mark.aliasing
def test_a_readers_write_faults_in_that_reader_alone_and_readers_add_no_copy():
    name = str(uuid.uuid4())
    with ferry.publish(name, torch.ones(1 << 24, device="cuda")), ferry.attach(name) as subscriber:
        used, held = ferry.stats()["device_bytes_in_use"], [subscriber.latest()[1] for _ in range(3)]
        finish(start(scribble, name, context=SPAWN))
        assert all(tensor.eq(1).all() for tensor in held) and ferry.stats()["device_bytes_in_use"] == used


def test_every_librarys_gpu_arrays_are_published_and_go_where_they_are_asked_for():
    run("""
        import cupy, jax, numpy as np, torch
        dense = torch.arange(60.0, device="cuda").reshape(3, 4, 5)
        tensors = [dense.clone().permute(2, 0, 1), dense[:, ::2].clone()[..., 1], dense[:0], torch.nn.Parameter(dense + 1), dense.cpu()]
        tree = tensors, cupy.arange(5), cupy.asarray(np.arange(3).astype(">i2")), jax.numpy.arange(4.0), np.ones(2)
        with ferry.publish(name := f"gpu-{os.getpid()}", tree):
            for device in (None, "cuda", "cpu"):
                received, plain, swapped, from_jax, host = ferry.attach(name, device=device).latest()[1]
                for seen, sent in zip(received, tensors, strict=True):
                    assert type(seen) is type(sent) and torch.equal(seen, sent.to(device))
                assert plain.tolist() == [0, 1, 2, 3, 4] and swapped.tolist() == [0, 1, 2] and from_jax.tolist() == [0, 1, 2, 3]
                assert type(plain) is (np.ndarray if device == "cpu" else cupy.ndarray) and type(host) is np.ndarray
    """, XLA_PYTHON_CLIENT_PREALLOCATE="false")  # fmt: skip
