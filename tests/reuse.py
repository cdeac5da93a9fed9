"""A `multiprocessing` context whose processes take turns in spawned interpreters.

The loader's tests start a thousand workers, and without fork each would spend seconds importing PyTorch.
Here a worker still gets its arguments as a spawned one does, and killing it kills its interpreter.
"""

import gc
import multiprocessing
import pickle
import traceback
from multiprocessing import connection, context, reduction

_idle = []


def _serve(link):
    import torch
    from torch.utils.data._utils import collate, worker

    import tensorferry._loader.shipping  # noqa: F401

    itself, new_shared = multiprocessing.current_process(), vars(torch.UntypedStorage).get("_new_shared")
    entries = dict(collate.default_collate_fn_map)
    gc.freeze()
    link.send(0)
    while True:
        try:
            request = link.recv_bytes()
        except (EOFError, OSError):
            return
        code = _run(request) if request else _collect()
        # What a worker changes in PyTorch.
        multiprocessing.process._current_process, worker._worker_info = itself, None
        collate.default_collate_fn_map.update(entries)
        if new_shared is not None:
            torch.UntypedStorage._new_shared = new_shared
        elif "_new_shared" in vars(torch.UntypedStorage):
            del torch.UntypedStorage._new_shared
        link.send(code)


def _run(request):
    try:
        multiprocessing.current_process()._inheriting = True
        process = multiprocessing.process._current_process = pickle.loads(request)
        process.run()
    except Exception:
        traceback.print_exc()
        return 1
    return 0


def _collect():
    gc.unfreeze()
    gc.collect()
    gc.freeze()
    return 0


class _Interpreter:
    def __init__(self):
        self.link, far = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("spawn").Process(target=_serve, args=(far,))
        self.process.start()
        multiprocessing.process._children.discard(self.process)
        far.close()
        self.link.recv()


class _Turn:
    """What `multiprocessing` calls a `Popen`."""

    def __init__(self, process):
        self.host, self.returncode = _idle.pop() if _idle else _Interpreter(), None
        self.pid, self.sentinel = self.host.process.pid, self.host.process.sentinel
        self.duplicate_for_child = lambda handle: reduction.duplicate(handle, self.sentinel)
        context.set_spawning_popen(self)
        try:
            request = reduction.ForkingPickler.dumps(process)
        finally:
            context.set_spawning_popen(None)
        self.host.link.send_bytes(request)
        # A loader that ends kills the workers that are still starting, which would cost an interpreter each.
        if process._target.__module__ == "tensorferry._loader.worker":
            post = process._args[0]
            while not memoryview(post.board)[post.index] and self.wait(0.001) is None:
                pass

    def wait(self, timeout=None):
        if self.returncode is None and connection.wait([self.host.link], timeout):
            try:
                self.returncode = self.host.link.recv()
                _idle.append(self.host)
            except (EOFError, OSError):
                self.host.process.join()
                self.returncode = self.host.process.exitcode
        return self.returncode

    def poll(self):
        return self.wait(0)

    def kill(self):
        if self.poll() is None:
            self.host.process.kill()
            self.host.process.join()
            self.returncode = self.host.process.exitcode

    terminate = kill

    def close(self):
        pass


class Process(multiprocessing.process.BaseProcess):
    _Popen = _Turn


class Reusing(context.SpawnContext):
    Process = Process


def collect_garbage():
    for host in _idle:
        host.link.send_bytes(b"")
        host.link.recv()


def end_interpreters():
    while _idle:
        (process := _idle.pop().process).kill()
        process.join()
