"""The contexts: the standard library's, with our queues, pipes, pools and processes.

As in PyTorch, the default start method is the standard library's own setting.
"""

import multiprocessing
import sys
from multiprocessing import context, managers
from typing import Any, SupportsIndex

from . import _executor, _manager, connection, pool, queue
from ._parcel import Packed


class _SendsTensors:
    """A process whose arguments and attributes reach the child our way."""

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        reduced: Any = super().__reduce_ex__(protocol)
        return reduced if len(reduced) < 3 else (*reduced[:2], Packed(reduced[2], self), *reduced[3:])


class Process(_SendsTensors, context.Process):
    pass


class SpawnProcess(_SendsTensors, context.SpawnProcess):
    pass


class _Context(context.BaseContext):
    def get_context(self, method: str | None = None) -> Any:
        return self if method is None else _by_method[multiprocessing.get_context(method).get_start_method()]

    def Queue(self, maxsize: int = 0) -> queue.Queue:
        """A queue on which a torch tensor is shared by being sent."""
        return queue.Queue(maxsize)

    def JoinableQueue(self, maxsize: int = 0) -> queue.JoinableQueue:
        """A `Queue` with `task_done` and `join`."""
        return queue.JoinableQueue(maxsize)

    def SimpleQueue(self) -> Any:
        """A queue with only `put`, `get`, `empty` and `close`."""
        # The standard library's pools take the queue apart, and a context has no other sign that one is being built.
        caller = sys._getframe(1)
        module = caller.f_globals.get("__name__")
        if module == "concurrent.futures.process":
            _executor.replace_call_queue(caller.f_locals["self"])
        elif module != "multiprocessing.pool":
            return queue.SimpleQueue()
        return connection.PipedQueue(ctx=self.get_context())

    def Pipe(self, duplex: bool = True) -> tuple[connection.Connection, connection.Connection]:
        """Two connected ends, on which a torch tensor is shared by being sent."""
        return connection.Pipe(duplex)

    def Pool(
        self,
        processes: int | None = None,
        initializer: Any = None,
        initargs: Any = (),
        maxtasksperchild: int | None = None,
    ) -> pool.Pool:
        """A pool in which torch tensors among arguments and results are shared."""
        return pool.Pool(processes, initializer, initargs, maxtasksperchild, self.get_context())

    def Manager(self) -> managers.SyncManager:
        """A running manager, whose objects share the torch tensors that they are given."""
        manager = managers.SyncManager(serializer=_manager.SERIALIZER, ctx=self.get_context())
        manager.start()
        return manager


class SpawnContext(_Context, context.SpawnContext):
    Process = SpawnProcess


_by_method: dict[str, _Context] = {"spawn": SpawnContext()}

if sys.platform != "win32":

    class ForkProcess(_SendsTensors, context.ForkProcess):
        pass

    class ForkServerProcess(_SendsTensors, context.ForkServerProcess):
        pass

    class ForkContext(_Context, context.ForkContext):
        Process = ForkProcess

    class ForkServerContext(_Context, context.ForkServerContext):
        Process = ForkServerProcess

    _by_method |= {"fork": ForkContext(), "forkserver": ForkServerContext()}


class _DefaultContext(_Context):
    def get_context(self, method: str | None = None) -> Any:
        """The context of a start method; by default, of the one that is set."""
        return super().get_context(multiprocessing.get_start_method() if method is None else method)


default = _DefaultContext()
