"""Ordinary map-style datasets. Each sample carries its index in its data, so that a batch can be checked."""

import collections
import io
import sys
import threading

import numpy as np
import torch
from PIL import Image

_buffers, _choosing = collections.defaultdict(list), threading.Lock()


def _recycled(shape, dtype):
    """An array that nothing else uses any more, if there is one. Faulting in a new one takes longer than filling it."""
    with _choosing:
        buffers = _buffers[shape, dtype]
        for index in range(len(buffers)):
            if sys.getrefcount(buffers[index]) == 2:
                return buffers[index]
        buffers.append(np.empty(shape, dtype))
        return buffers[-1]


class Images:
    """`check` gives two views of a batch, which must be equal."""

    def __init__(self, stored, length, dtype=torch.uint8):
        self.data, self.length = torch.empty(stored, 3, 224, 224, dtype=dtype), length
        self.data.view(torch.int64).random_()
        self.data[:, -1, -1, -1] = torch.arange(stored) % 256

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.data[index % len(self.data)], index % len(self.data) % 256

    @staticmethod
    def collate(samples):
        images, labels = zip(*samples, strict=True)
        batch = torch.from_numpy(_recycled((len(images), *images[0].shape), images[0].numpy().dtype))
        return torch.stack(images, out=batch), torch.tensor(labels)

    @staticmethod
    def check(batch):
        return batch[0][:, -1, -1, -1], batch[1]


class Tokens:
    """Rows of a tokenised corpus."""

    def __init__(self, length):
        self.ids, self.length = np.random.default_rng(0).integers(50_000, size=(8192, 512)), length
        self.masks = np.ones_like(self.ids)
        self.masks[:, -1] = self.ids[:, -1]

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"input_ids": self.ids[index % 8192], "attention_mask": self.masks[index % 8192]}

    @staticmethod
    def collate(samples):
        return {key: torch.from_numpy(np.array([sample[key] for sample in samples])) for key in samples[0]}

    @staticmethod
    def check(batch):
        return batch["input_ids"][:, -1], batch["attention_mask"][:, -1]


class Jpegs:
    """Photograph-sized JPEGs, decoded and resized with Pillow."""

    def __init__(self, length):
        self.files, self.length, random = [], length, np.random.default_rng(0)
        for _ in range(64):
            image = Image.fromarray(random.integers(256, size=(47, 63, 3), dtype=np.uint8)).resize((500, 375))
            image.save(file := io.BytesIO(), "JPEG", quality=90)
            self.files.append(file.getvalue())
        self.corners = [int(self.decode(index)[-1, -1, -1]) for index in range(64)]

    def decode(self, index):
        return np.array(Image.open(io.BytesIO(self.files[index % 64])).resize((224, 224), Image.Resampling.BILINEAR))

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.from_numpy(self.decode(index)), self.corners[index % 64]

    collate, check = staticmethod(Images.collate), staticmethod(Images.check)
