"""Three stages in three processes: make images, normalise them, and measure them.

A batch moves into shared memory once. The second stage changes it in place and passes it on with no copy.
"""

import torch

import tensorferry.multiprocessing as mp

BATCHES = 40


def make_batch(index):
    return 255 * torch.rand(16, 3, 64, 64, generator=torch.Generator().manual_seed(index))


def normalise(images):
    return images.sub_(127.5).div_(73.6)


def first_stage(outbox):
    for index in range(BATCHES):
        outbox.put(make_batch(index))
    # Its messages outlive it, so it need not wait for the others.
    outbox.put(None)


def second_stage(inbox, outbox):
    while (images := inbox.get()) is not None:
        outbox.put(normalise(images))
    outbox.put(None)


def main():
    context = mp.get_context("spawn")
    raw, ready = context.Queue(maxsize=4), context.Queue(maxsize=4)
    stages = [
        context.Process(target=first_stage, args=(raw,), daemon=True),
        context.Process(target=second_stage, args=(raw, ready), daemon=True),
    ]
    for stage in stages:
        stage.start()

    deviations = []
    while (images := ready.get(timeout=300)) is not None:
        deviations.append(images.std())
    for stage in stages:
        stage.join()

    torch.testing.assert_close(deviations, [normalise(make_batch(index)).std() for index in range(BATCHES)])
    print(f"{len(deviations)} batches, with a standard deviation of {torch.stack(deviations).mean():.3f}")


if __name__ == "__main__":
    main()
