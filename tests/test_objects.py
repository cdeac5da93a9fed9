"""Python objects arrive as they were sent, identity included."""

import collections
import dataclasses
import functools
import gc
import math
import multiprocessing
import pickle
import sys
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorferry as ferry
from helpers import PATIENCE, through_queue

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True, slots=True)
class Record:
    value: object


class Custom:
    def __init__(self, value):
        self.value = value


@pytest.mark.parametrize(
    "value",
    [None, True, -(2**63), 2**63, 1.5, -0.0, "", "é\0😀", "\ud800", b"", bytes(range(256)) * 4000, bytearray(b"a"),
     (), [], {}, {1, 2}, {(1, "a"): [None]}, 1j, range(3), np.float32(2), Pair(1, 2), collections.OrderedDict(b=1, a=2)],
    ids=lambda value: ascii(value)[:20],
)  # fmt: skip
def test_a_plain_value_keeps_its_type(value):
    received = through_queue(value)
    assert type(received) is type(value) and repr(received) == repr(value)


def test_nan_arrives():
    assert math.isnan(through_queue(math.nan))


@pytest.mark.parametrize("wrap", [lambda x: Pair(x, 0), Record, Custom, lambda x: collections.deque([x])])
def test_an_array_inside_any_object_travels_through_shared_memory(wrap):
    q = ferry.Queue()
    shared = ferry.share(np.zeros(3))
    q.put(wrap(shared))
    received = q.get()
    shared += 1
    assert type(received) is type(wrap(0))
    assert (getattr(received, "value", None) if hasattr(received, "value") else received[0]).tolist() == [1, 1, 1]


@pytest.mark.parametrize("extra", [None, Pair(0, 0)], ids=["native", "pickled"])
def test_the_same_object_twice_arrives_as_one(extra):
    objects = [
        np.ones(2),
        np.ones(50_000),
        np.zeros(2, "M8[s]"),
        [],
        {},
        (1, []),
        "text" + str(extra),
        b"ab" * 9,
        Custom(1),
    ]
    objects += [[index] for index in range(40)]
    first, second, _ = through_queue([objects.copy(), dict(enumerate(objects)), extra])
    assert all(one is other for one, other in zip(first, second.values(), strict=True))
    assert len(set(map(id, first))) == len(objects)


def test_cycles_arrive():
    items = [np.ones(2)]
    items.append({"up": items})
    received = through_queue(items)
    assert received[1]["up"] is received

    knot = ([],)
    knot[0].append(knot)
    received = through_queue(knot)
    assert received[0][0] is received


def nested(depth):
    value = np.ones(1)
    for _ in range(depth):
        value = [value]
    return value


def test_deep_nesting_arrives_up_to_pythons_limit():
    for depth in [99, 100, 101, 300]:
        assert repr(through_queue(nested(depth))) == repr(nested(depth))
    with pytest.raises(RecursionError):
        through_queue(nested(100_000))


def test_shared_substructure_is_not_expanded():
    value = []
    for _ in range(80):
        value = [value, value]
    received = through_queue(value)
    assert received[0] is received[1]


def test_ten_thousand_tiny_arrays():
    received = through_queue([np.full(3, index) for index in range(10_000)])
    assert [int(array[2]) for array in received] == list(range(10_000))


def test_a_connection_travels_as_it_does_in_multiprocessing():
    near, far = multiprocessing.Pipe()
    through_queue(far).send("hello")
    assert near.recv() == "hello"


@settings(max_examples=2000, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([*range(19), *range(0x85, 0x93), 0, 0, 0, 255]), max_size=40).map(bytes))
def test_a_malformed_body_raises(body):
    try:
        ferry._native.decode_body(body, [ferry._native.from_bytes(bytes(8), [2], "int32")])
    except Exception as error:
        # A panic is not an Exception, and a crash ends the run.
        assert str(error) or isinstance(error, EOFError | MemoryError)


def test_numpys_scalars_keep_their_type_and_bits():
    numbers = [np.dtype(code).type(3) for code in "?bBhHiIlLqQefdgFDG"]
    sent = [*numbers, np.float32("nan"), np.float16("-0"), np.str_("a"), np.datetime64(1, "s"), np.timedelta64(2, "ms")]
    assert [type(each) for each in through_queue(numbers)] == [type(each) for each in numbers]
    assert repr(through_queue(sent[:-3])) == repr(sent[:-3])
    # Where a long double is a double, NumPy pickles it as one.
    assert repr(through_queue(sent)) == repr(pickle.loads(pickle.dumps(sent)))


def test_short_strings_in_dictionaries_arrive_right_however_many_there_are():
    words = {f"k{index}é"[: 1 + index % 9] + "x" * (index % 70): str(index) for index in range(20_000)}
    assert [list(through_queue(words).items()) for _ in range(2)] == [list(words.items())] * 2


def test_a_waiting_put_has_taken_its_snapshot():
    q, array = ferry.Queue(1), np.ones(100)
    q.put(None)
    # With no switch of threads until `put` sleeps.
    interval, begun = sys.getswitchinterval(), threading.Event()
    sys.setswitchinterval(PATIENCE)
    try:
        (sender := threading.Thread(target=lambda: begun.set() or q.put(array))).start()
        begun.wait()
        array[:] = 2
    finally:
        sys.setswitchinterval(interval)
    assert q.get() is None and (q.get() == 1).all()
    sender.join()


@pytest.mark.parametrize("is_enabled", [True, False])
def test_receiving_leaves_the_collector_as_it_was(is_enabled):
    gc.enable() if is_enabled else gc.disable()
    try:
        through_queue([{"a": (np.ones(2), Custom([]))}])
        assert gc.isenabled() == is_enabled
    finally:
        gc.enable()


def test_messages_with_cycles_are_collected_in_a_loop_that_makes_no_objects(request):
    request.addfinalizer(functools.partial(gc.set_threshold, *gc.get_threshold()))
    gc.set_threshold(700)
    q, knot, before = ferry.Queue(), {"array": np.ones(4096)}, ferry.stats()["host_bytes_in_use"]
    knot["itself"] = knot
    for _ in range(10_000):
        q.put(knot)
        q.get()
    # Asking would start a collection.
    gc.disable()
    try:
        assert ferry.stats()["host_bytes_in_use"] - before < 5000 * knot["array"].nbytes
    finally:
        gc.enable()


def test_a_torch_function_mode_never_finds_the_collector_paused():
    import torch

    class Watching(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            seen.append(gc.isenabled())
            return function(*args, **kwargs or {})

    tensor, seen = torch.ones(2), []
    with Watching():
        through_queue(tensor)
    assert seen and all(seen)
