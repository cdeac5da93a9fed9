"""Instances arrive as pickle would give them, whether or not they are ordinary enough to do without it."""

import abc
import copyreg
import dataclasses
import enum
import pickle
import sys
import types
import typing
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest

import tensorferry as ferry
from helpers import through_queue
from tensorferry import _pickling

T = typing.TypeVar("T")


class Plain:
    def __init__(self, value=1):
        self.value = value


@dataclasses.dataclass(frozen=True)
class Frozen:
    value: object = 1


class Generic(Plain, typing.Generic[T]):
    pass


class Abstract(Plain, abc.ABC):
    pass


class Guarded(Plain):
    value = property(lambda self: vars(self)["value"], lambda self, value: vars(self).update(value=value + 1))


class Outer:
    class Inner(Plain):
        pass


class Slotted(Plain):
    __slots__ = ("value",)


class Trimmed(Plain):
    def __getstate__(self):
        return {"value": "trimmed"}


class Restored(Plain):
    def __setstate__(self, state):
        self.value = "restored", state


class Reduced(Plain):
    def __reduce__(self):
        return Plain, ("reduced",)


class ReducedEx(Plain):
    def __reduce_ex__(self, protocol):
        return Plain, ("reduced",)


class Made(Plain):
    def __new__(cls, *arguments):
        (made := super().__new__(cls)).arguments = arguments
        return made

    def __getnewargs__(self):
        return ("again",)


class Dynamic(Plain):
    def __getattr__(self, name):
        if name != "__setstate__":
            raise AttributeError(name)
        return lambda state: vars(self).update(value="dynamic")


class Named(Plain):
    __slotnames__ = ["kind"]  # noqa: RUF012
    kind = "of the class"


class Masked(Plain):
    __dict__ = property(lambda self: {})


class Listed(list):
    pass


class Colour(enum.Enum):
    red = 1


def with_own_reducer():
    (instance := Plain()).__reduce_ex__ = lambda protocol: (Plain, ("own",))
    return instance


def described(obj):
    return type(obj), getattr(obj, "value", None), repr(vars(obj)), obj if isinstance(obj, list) else None


ORDINARY = [Plain, Frozen, Generic, Abstract, Guarded, Outer, Outer.Inner]
OTHERS = [Slotted, Trimmed, Restored, Reduced, ReducedEx, Made, Dynamic, Named, Masked, Generic[int], with_own_reducer]
OTHERS += [lambda: Listed([1]), lambda: Colour.red, lambda: ValueError(1), lambda: types.SimpleNamespace(value=1)]


@pytest.mark.parametrize("make", ORDINARY + OTHERS)
def test_an_instance_arrives_as_from_pickle(make):
    sent = [make(), make()]
    assert (_pickling.ordinary_class(sent[0]) is not None) == (make in [*ORDINARY, Generic[int], with_own_reducer])
    assert list(map(described, through_queue(sent))) == list(map(described, pickle.loads(pickle.dumps(sent))))


@pytest.mark.parametrize("table", [copyreg.dispatch_table, ForkingPickler._extra_reducers], ids=["copyreg", "forking"])
def test_a_reducer_that_is_registered_later_is_used(table, monkeypatch):
    assert through_queue(Plain()).value == 1
    monkeypatch.setitem(table, Plain, lambda _: (Plain, ("registered",)))
    assert through_queue(Plain()).value == "registered"


def test_a_reducer_for_a_metaclass_is_used(monkeypatch):
    monkeypatch.setitem(ForkingPickler._extra_reducers, abc.ABCMeta, lambda _: (pickle.loads, (pickle.dumps(Plain),)))
    assert type(through_queue(Abstract())) is Plain


def test_the_receivers_class_decides_how_state_is_set(monkeypatch):
    q = ferry.Queue()
    q.put(Plain())
    monkeypatch.setattr(sys.modules[__name__], "Plain", Restored)
    assert q.get().value == ("restored", {"value": 1})


def test_a_class_that_cannot_be_named_raises_as_in_pickle():
    class Local:
        pass

    with pytest.raises((AttributeError, pickle.PicklingError), match="local object"):
        through_queue(Local())


def test_identity_and_cycles_are_kept():
    knot, array = Plain(), np.ones(2)
    knot.value = (knot, array, {Frozen(): knot})
    received = through_queue(knot)
    assert received.value[0] is received is received.value[2][Frozen()] and received.value[1].all()
    assert all(name is sys.intern("value") for name in vars(received))

    one, other = Plain([]), Plain()
    other.__dict__ = one.__dict__
    one, other, cls = *through_queue([one, other]), through_queue([Plain(), Plain])[1]
    assert one.value is other.value and cls is Plain


def test_a_long_chain_arrives():
    chain = Plain(None)
    for _ in range(150):
        chain = Plain(chain)
    length, chain = 0, through_queue(chain)
    while chain := chain.value:
        length += 1
    assert length == 150
