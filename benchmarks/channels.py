"""Each peer's queue, at its best settings.

A channel is made in the parent and pickled for the child. Its `sender` gives a function that takes
a message, and its `receiver` one that returns what the payload's `read` makes of the next.
"""

import ctypes
import multiprocessing
import pickle
import uuid

import numpy as np
import torch
import torch.multiprocessing
from torch.utils._pytree import tree_map

import tensorferry as ferry

from .race import OURS

SPAWN = multiprocessing.get_context("spawn")


class Ferry:
    def __init__(self, payload, depth):
        self.queue, self.payload = self.new_queue(payload, depth), payload

    def new_queue(self, payload, depth):
        return ferry.Queue(depth)

    def sender(self):
        return self.queue.put

    def receiver(self):
        get, read = self.queue.get, self.payload.read
        return lambda: read(get())


class Standard(Ferry):
    def new_queue(self, payload, depth):
        return SPAWN.Queue(depth)


class Torch(Standard):
    """It moves a CPU tensor to shared memory once, so it is given a new one over the same ordinary memory each time."""

    def sender(self):
        put = self.queue.put

        def renew(leaf):
            if isinstance(leaf, torch.Tensor) and leaf.is_cpu and not leaf.is_shared():
                leaf = leaf.numpy()
            return torch.from_numpy(leaf) if isinstance(leaf, np.ndarray) else leaf

        if self.payload.arrays == 1:
            return lambda array: put(torch.from_numpy(array))
        leaves = torch.utils._pytree.tree_leaves(self.payload.make(0))
        if len(leaves) > 1000:
            # Otherwise it runs out of descriptors, and drops the message.
            torch.multiprocessing.set_sharing_strategy("file_system")
        is_cpu = any(map(_has_cpu_array, leaves))
        return (lambda message: put(tree_map(renew, message))) if is_cpu else put

    def receiver(self):
        get, read = self.queue.get, self.payload.read
        return (lambda: read(get().numpy())) if self.payload.arrays == 1 else super().receiver()


def _has_cpu_array(leaf):
    return isinstance(leaf, np.ndarray) or (isinstance(leaf, torch.Tensor) and leaf.is_cpu)


class FasterFifo(Ferry):
    """It takes all the messages that are waiting at once, and arrays go as their bytes."""

    def new_queue(self, payload, depth):
        import faster_fifo

        return faster_fifo.Queue(depth * (payload.size * 9 // 8 + 1000))

    def sender(self):
        if self.payload.arrays == 1:
            self.queue.dumps = np.ndarray.tobytes
        return lambda message, put=self.queue.put: put(message, True, 1000.0)

    def receiver(self):
        get_many, read, waiting = self.queue.get_many, self.payload.read, []
        if self.payload.arrays == 1:
            self.queue.loads = lambda view: np.frombuffer(view, np.uint8)

        def receive():
            if not waiting:
                waiting.extend(map(read, reversed(get_many(True, 1000.0))))
            return waiting.pop()

        return receive


class Dejaq(Ferry):
    """The message is read in place, by its callback."""

    def new_queue(self, payload, depth):
        import dejaq

        return dejaq.DejaQueue(depth * (payload.size * 9 // 8 + 1000))

    def receiver(self):
        get, read = self.queue.get, self.payload.read
        return lambda: get(callback=read)


class _Views(dict):
    """iceoryx2 reuses a few addresses, so the arrays over each are made only once."""

    def __init__(self, payload, size):
        self.size, self.count = size, payload.arrays

    def __missing__(self, address):
        whole = np.frombuffer((ctypes.c_uint8 * self.size).from_address(address), np.uint8)
        self[address] = (
            memoryview(whole) if not self.count else whole if self.count == 1 else np.split(whole, self.count)
        )
        return self[address]


class Iceoryx:
    """A fixed-size payload, and a receiver that spins. Anything but arrays is pickled."""

    def __init__(self, payload, depth):
        self.name, self.payload, self.depth = f"benchmark-{uuid.uuid4()}", payload, depth

    def service(self):
        import iceoryx2 as iox

        iox.set_log_level(iox.LogLevel.Error)
        self.node = iox.NodeBuilder.new().create(iox.ServiceType.Ipc)
        kind = type("Bytes", (ctypes.Structure,), {"_fields_": [("data", ctypes.c_uint8 * self.payload.size)]})
        builder = self.node.service_builder(iox.ServiceName.new(self.name)).publish_subscribe(kind)
        builder = builder.subscriber_max_buffer_size(self.depth).enable_safe_overflow(False).history_size(0)
        return (
            iox,
            builder.max_publishers(1).max_subscribers(1).open_or_create(),
            _Views(self.payload, self.payload.size),
        )

    def sender(self):
        iox, service, views = self.service()
        publisher = (
            service.publisher_builder().backpressure_strategy(iox.BackpressureStrategy.RetryUntilDelivered).create()
        )
        # The methods under its Python wrappers, which only check types.
        loan, finish = getattr(publisher, "__loan_uninit"), getattr(iox.SampleMutUninit, "__assume_init")

        def send_array(array):
            sample = loan()
            views[sample.payload_ptr][:] = array
            finish(sample).send()

        def send_arrays(arrays):
            sample = loan()
            for view, array in zip(views[sample.payload_ptr], arrays, strict=True):
                view[:] = array
            finish(sample).send()

        def send_object(message):
            sample, data = loan(), pickle.dumps(message, 5)
            views[sample.payload_ptr][: len(data)] = data
            finish(sample).send()

        return [send_object, send_array, send_arrays][min(self.payload.arrays, 2)]

    def receiver(self):
        _, service, views = self.service()
        take, read = service.subscriber_builder().create().receive, self.payload.read
        read = read if self.payload.arrays else lambda view, read=read: read(pickle.loads(view))

        def receive():
            while (sample := take()) is None:
                pass
            return read(views[sample.payload_ptr])

        return receive


class NoTransport:
    """The limit of a GPU round trip: each side reads a tensor of its own, and passes on only its number."""

    def __init__(self, payload, depth):
        self.number, self.payload = SPAWN.RawValue("q"), payload

    def sender(self):
        return lambda message: setattr(self.number, "value", self.payload.read(message))

    def receiver(self):
        def receive():
            while not (number := self.number.value):
                pass
            self.number.value = 0
            return number

        return receive


CHANNELS = {
    OURS: Ferry,
    "PyTorch": Torch,
    "multiprocessing": Standard,
    "iceoryx2": Iceoryx,
    "faster-fifo": FasterFifo,
    "dejaq": Dejaq,
}
LIMITS = {"no transport": NoTransport}
