"""CPython's own tests of Queue, SimpleQueue, JoinableQueue, Pipe and Pool, run against our classes."""

import collections
import functools
import multiprocessing
import types
import unittest

import pytest

import tensorferry.multiprocessing as mp
from helpers import WINDOWS

cpython = pytest.importorskip("test._test_multiprocessing", reason="this Python was installed without its tests")

SUITES = {
    "_TestQueue": {"Queue", "JoinableQueue"},
    "TestSimpleQueue": {"SimpleQueue"},
    "_TestConnection": {"Pipe"},
    "_TestPoll": {"Pipe"},
    "_TestPicklingConnections": {"Pipe"},
    "_TestPool": {"Pool"},
    "_TestPoolWorkerErrors": {"Pool"},
    "_TestPoolWorkerLifetime": {"Pool"},
}
OUR_CLASSES = {
    "Queue": mp.queue.Queue,
    "JoinableQueue": mp.queue.JoinableQueue,
    "SimpleQueue": mp.queue.SimpleQueue,
    "Pipe": mp.connection.Connection,
    "Pool": mp.pool.Pool,
}
EXCLUDED = {
    "TestSimpleQueue.test_closed": "it reads the private _reader and _writer, and our queue is no pipe",
    "_TestQueue.test_queue_feeder_on_queue_feeder_error": "it subclasses the standard Queue, for a private hook",
    "_TestQueue.test_no_import_lock_contention": "it writes a module that names the standard library",
    "_TestPoolWorkerLifetime.test_worker_finalization_via_atexit_handler_of_multiprocessing": (
        "it runs a program that names the standard library"
    ),
}

made = collections.Counter()


def counting(name):
    def make(*args, **kwargs):
        made[name] += 1
        result = getattr(mp, name)(*args, **kwargs)
        assert {type(each) for each in (result if name == "Pipe" else [result])} == {OUR_CLASSES[name]}
        return result

    return make


def mixin():
    ours = {name: staticmethod(counting(name)) for name in OUR_CLASSES}
    return type("Ours", (cpython.ProcessesMixin,), ours | {"Process": mp.Process})


def case_class(name):
    """Made on import, so that a spawned child finds it. The tests also say `multiprocessing.Queue()` outright."""
    base = getattr(cpython, name)
    bases = (base,) if issubclass(base, unittest.TestCase) else (base, mixin(), unittest.TestCase)
    return type(name, bases, {"__module__": __name__, "__test__": False})


CASES = {name: case_class(name) for name in SUITES}
globals().update(CASES)


def ours_in_place_of_the_module():
    module = types.ModuleType("multiprocessing")
    vars(module).update(vars(multiprocessing), Process=mp.Process, **{name: counting(name) for name in OUR_CLASSES})
    return module


@functools.cache
def names_in(suite):
    names = unittest.defaultTestLoader.getTestCaseNames(CASES[suite])
    return [name for name in names if f"{suite}.{name}" not in EXCLUDED]


def methods(suite):
    """The pools' tests start dozens of workers, which is slow where each is a new interpreter."""
    if WINDOWS:
        return ["spawn"]
    return ["fork", "spawn"] if suite in ("_TestQueue", "TestSimpleQueue", "_TestConnection") else ["fork"]


class CheckedResult(unittest.TestResult):
    """Notes the tests that passed without making anything of ours."""

    def __init__(self):
        super().__init__()
        self.without_ours = []

    def startTest(self, test):
        super().startTest(test)
        self.before = made.total()

    def addSuccess(self, test):
        if made.total() == self.before and not isinstance(getattr(test, "pool", None), mp.pool.Pool):
            self.without_ours.append(test.id())


@pytest.mark.parametrize(("suite", "method"), [(suite, method) for suite in SUITES for method in methods(suite)])
def test_cpythons_suite_passes(suite, method, monkeypatch, tmp_path):
    monkeypatch.setattr(cpython, "multiprocessing", ours_in_place_of_the_module())
    monkeypatch.chdir(tmp_path)
    made.clear()
    previous, result = mp.get_start_method(allow_none=True), CheckedResult()
    mp.set_start_method(method, force=True)
    try:
        unittest.TestSuite(map(CASES[suite], names_in(suite))).run(result)
    finally:
        mp.set_start_method(previous, force=True)
    assert result.wasSuccessful(), "\n".join(f"{test}\n{text}" for test, text in result.errors + result.failures)
    assert result.testsRun > len(result.skipped) and set(made) == SUITES[suite] and not result.without_ours
    print(f"{suite}, {method}: {result.testsRun} run, {len(result.skipped)} skipped by CPython; made {dict(made)}")
