"""A trainer hands its weights to an inference server that knows only their name."""

import os
import subprocess
import sys

import torch

import tensorferry as ferry


def new_model():
    return torch.nn.Linear(4, 1)


def serve(name):
    model, weights, version = new_model(), ferry.attach(name, timeout=60), 0
    print("attached", flush=True)
    try:
        while True:
            version, state = weights.wait(newer_than=version)
            # With `assign`, the model computes with the shared memory itself.
            model.load_state_dict(state, assign=True)
    except ferry.PublisherGone:
        answer = model(torch.ones(4)).item()
    assert abs(answer - 4) < 0.01
    print(f"version {version} says that 1 + 1 + 1 + 1 = {answer:.2f}")


def train(name):
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    server = subprocess.Popen([sys.executable, __file__, name], stdout=subprocess.PIPE, text=True)
    with ferry.publish(name, model.state_dict()) as weights:
        server.stdout.readline()
        for _ in range(200):
            inputs = torch.randn(64, 4)
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(inputs), inputs.sum(1, keepdim=True)).backward()
            optimizer.step()
            weights.update(model.state_dict())
    print(server.communicate()[0], end="")
    sys.exit(server.returncode)


if __name__ == "__main__":
    serve(sys.argv[1]) if sys.argv[1:] else train(f"weights-{os.getpid()}")
