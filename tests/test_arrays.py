"""Each library's arrays arrive with their type, dtype, shape, memory order and values."""

import copy
import io
import threading
import warnings

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorferry as ferry
from helpers import echo_process, in_use, run, through_queue
from test_objects import Custom, Pair, Record

NUMPY_DTYPES = [
    *map(np.dtype, "?bBhHiIlLqQefdgFDG"),
    *map(np.dtype, [">i4", ">f8", "S5", "U3", "V7", "M8[ns]", "m8[D]"]),
    np.dtype([("a", "u1"), ("b", "f8", (2,)), ("c", [("d", "U2")])]),
    np.dtype([("a", "u1"), ("b", "i4")], align=True),
    np.dtype("f4", metadata={"unit": "m"}),
    *map(np.dtype, [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]),
]
TORCH_DTYPES = sorted(
    {
        dtype
        for dtype in vars(torch).values()
        if isinstance(dtype, torch.dtype) and not str(dtype).startswith("torch.q")
    },
    key=str,
)
pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|beta|prototype|deprecated|invariant).*:UserWarning")


def numpy_array(dtype, shape, seed):
    data = np.random.default_rng(seed).bytes(int(np.prod(shape)) * dtype.itemsize)
    return np.frombuffer(data, dtype).reshape(shape)


def torch_tensor(dtype, shape, seed):
    raw = np.random.default_rng(seed).integers(2 if dtype is torch.bool else 256, size=(*shape, dtype.itemsize))
    flat = torch.empty(raw.size, dtype=torch.uint8).copy_(torch.from_numpy(raw).flatten())
    return flat.view(dtype).reshape(shape)


def raw(array):
    """The elements as a NumPy array of opaque values, with the same strides."""
    if isinstance(array, np.ndarray):
        return array.view(f"V{array.itemsize}")
    same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}.get(array.element_size(), array.dtype)
    return raw(array.detach().view(same_size).numpy())


def memory_order(array, dims):
    return sorted(dims, key=lambda dim: abs(array.strides[dim]))


def assert_same(received, sent):
    assert type(received) is type(sent)
    if isinstance(sent, np.ndarray | torch.Tensor):
        assert (received.dtype, received.shape) == (sent.dtype, sent.shape)
        assert getattr(received.dtype, "metadata", None) == getattr(sent.dtype, "metadata", None)
        received, sent = raw(received), raw(sent)
        assert received.tobytes() == sent.tobytes()
        if sent.size:
            dims = [dim for dim in range(sent.ndim) if sent.shape[dim] > 1 and sent.strides[dim] != 0]
            assert memory_order(received, dims) == memory_order(sent, dims)
            assert received.flags.writeable and received.ctypes.data % 64 == 0
    elif isinstance(sent, dict):
        assert_same(list(received.items()), list(sent.items()))
    elif isinstance(sent, list | tuple):
        for pair in zip(received, sent, strict=True):
            assert_same(*pair)
    elif isinstance(sent, Record | Custom):
        assert_same(received.value, sent.value)
    else:
        assert received == sent


@st.composite
def arrays(draw):
    shape = draw(st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 8, 8, 17, 33]), max_size=4))
    seed, is_numpy = draw(st.integers(0, 2**32)), draw(st.booleans())
    make, dtypes = (numpy_array, NUMPY_DTYPES) if is_numpy else (torch_tensor, TORCH_DTYPES)
    array = make(draw(st.sampled_from(dtypes)), shape, seed)
    steps = st.sampled_from([1, 1, 1, 2, 3, -1, -2] if is_numpy else [1, 1, 1, 2, 3])
    array = array[(*(slice(draw(st.sampled_from([None, None, 1])), None, draw(steps)) for _ in shape), ...)]
    order = draw(st.permutations(range(len(shape))))
    array = array.transpose(order) if is_numpy else array.permute(order)
    if draw(st.integers(0, 4)) == 0:
        wider = (2, *(3 if size == 1 else size for size in array.shape))
        array = np.broadcast_to(array, wider) if is_numpy else array.expand(wider)
    return array


def containers(children):
    return st.one_of(
        st.lists(children, max_size=4),
        st.lists(children, max_size=4).map(tuple),
        st.dictionaries(st.text(max_size=4) | st.integers(), children, max_size=4),
        st.builds(Pair, children, children),
        st.builds(Record, children),
        st.builds(Custom, children),
    )


scalars = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()


def test_random_nested_messages_round_trip_between_processes():
    with echo_process() as echo:

        @settings(max_examples=1000, derandomize=True, deadline=None, database=None)
        @given(st.recursive(arrays() | arrays() | scalars, containers, max_leaves=8))
        def check(message):
            assert_same(echo(message), message)

        check()


@pytest.mark.parametrize("length", [3, 5000])
def test_every_dtype(length):
    for dtype in NUMPY_DTYPES:
        assert_same(through_queue(sent := numpy_array(dtype, (length, 4), 0)[:, ::2]), sent)
    for dtype in TORCH_DTYPES:
        assert_same(through_queue(sent := torch_tensor(dtype, (length, 4), 0)[:, ::2]), sent)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a,
        lambda a: a.T,
        lambda a: a[::-1, 1:],
        lambda a: a[:, ::2],
        lambda a: a.reshape(-1)[3:],
        lambda a: a[:1],
    ],
)
def test_copies_large_enough_for_several_threads(view):
    sent = view(numpy_array(np.dtype("u1"), (3, 20_000_003), 1))
    assert_same(through_queue(sent), sent)


def test_an_array_over_4_gib():
    run("""
        import numpy as np
        sent = np.zeros(2**32 + 4096, np.uint8)
        marks = [0, 2**31, 2**32 - 1, 2**32, -1]
        sent[marks] = [1, 2, 3, 4, 5]
        received = through_queue(sent)
        assert received.shape == sent.shape and received[marks].tolist() == [1, 2, 3, 4, 5]
        assert np.count_nonzero(received) == 5
    """, TENSORFERRY_MAX_BYTES=str(5 << 30))  # fmt: skip


class Tagged(torch.Tensor):
    pass


def tagged():
    tensor = torch.arange(6.0)[1::2].as_subclass(Tagged)
    tensor.tag = "x"
    return tensor


def with_attribute():
    tensor = torch.ones(2)
    tensor.tag = "x"
    return tensor


IRREGULAR = {
    "coo": lambda: torch.rand(99, 99).to_sparse().requires_grad_(),
    "uncoalesced": lambda: torch.sparse_coo_tensor([[1, 1]], [2, 3], (4,)),
    "csc": lambda: torch.rand(99, 99).to_sparse_csc(),
    "csr": lambda: torch.eye(4).to_sparse_csr(),
    "quantised": lambda: torch.quantize_per_tensor(torch.rand(5000, 3), 0.1, 3, torch.quint8),
    "conjugate": lambda: torch.tensor([1 + 2j, 3 - 4j]).conj(),
    "negative": lambda: torch.tensor([1 + 2j, 3 - 4j]).conj().imag,
    "requires_grad": lambda: torch.ones(3, requires_grad=True),
    "not a leaf": lambda: torch.ones(3, requires_grad=True) * 2,
    "parameter": lambda: torch.nn.Parameter(torch.rand(100, 100)),
    "subclass": tagged,
    "attribute": with_attribute,
    "lazy zeros": lambda: torch._efficientzerotensor(3),
    "meta": lambda: torch.empty(3, 4, device="meta"),
    "inference": torch.inference_mode()(lambda: torch.ones(3)),
}


@pytest.mark.parametrize("kind", IRREGULAR)
def test_torch_tensors_that_are_more_than_their_bytes(kind):
    sent = IRREGULAR[kind]()
    received = through_queue(sent)
    assert type(received) is type(sent) and received.requires_grad == sent.requires_grad
    assert getattr(received, "tag", None) == getattr(sent, "tag", None)
    torch.testing.assert_close(received, sent, rtol=0, atol=0)
    if kind != "meta" and sent.layout is torch.strided:
        assert not sent.is_shared()


def test_a_nested_tensor_and_a_module():
    rows = [torch.rand(2, 3), torch.rand(4, 3)]
    module = torch.nn.Linear(100, 100)
    nested, copied = through_queue((torch.nested.nested_tensor(rows), module))
    assert_same([row.tolist() for row in nested.unbind()], [row.tolist() for row in rows])
    assert torch.equal(copied(module.bias), module(module.bias))


def test_a_tensor_loaded_with_mmap(tmp_path):
    torch.save(torch.arange(5000), tmp_path / "t.pt")
    np.arange(5000).tofile(tmp_path / "t.bin")
    mapped = torch.from_file(str(tmp_path / "t.bin"), shared=True, size=5000, dtype=torch.int64)
    for sent in [torch.load(tmp_path / "t.pt", mmap=True), mapped]:
        assert torch.equal(through_queue(sent), torch.arange(5000))


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.array([{"a": 1}, None, "x"], dtype=object),
        lambda: np.array(["a", "long " * 20], dtype=np.dtypes.StringDType()),
        lambda: np.ma.masked_array([1, 2, 3], mask=[0, 1, 0]),
        lambda: np.rec.array([(1, 2.0)], dtype=[("a", "i4"), ("b", "f8")]),
        lambda: np.zeros(3, dtype=[]),
        lambda: np.zeros((1,) * 64, "M8[s]"),
        lambda: np.frombuffer(bytes(range(41)), "f8", offset=1),
    ],
)
def test_numpy_arrays_without_a_fast_path(make):
    received = through_queue(make())
    assert type(received) is type(make()) and repr(received) == repr(make())


def test_jax_arrays():
    run("""
        import jax, jax.numpy as jnp, numpy as np
        names = "bool int4 int8 uint32 float16 bfloat16 float8_e4m3fn float8_e5m2 float32 complex64".split()
        sent = [jnp.arange(size).astype(name) for name in names for size in (0, 5, 20_000)]
        sent += [jnp.asarray(1.0), jnp.full(3, 2) + 1, jnp.arange(6).reshape(2, 3).T]
        with jax.enable_x64(True):
            sent += [jnp.arange(3, dtype="float64") / 3]
        with echo_process() as echo:
            for array, received in zip(sent, echo(sent), strict=True):
                assert isinstance(received, jax.Array) and received.devices() == array.devices()
                assert (received.dtype, received.shape, received.weak_type) == (array.dtype, array.shape, array.weak_type)
                assert np.asarray(received).tobytes() == np.asarray(array).tobytes()
            key = jax.random.key(3)
            assert jax.random.normal(echo(key)) == jax.random.normal(key)
    """, JAX_PLATFORMS="cpu")  # fmt: skip


def test_a_received_tensor_has_a_storage_of_its_own_size():
    for size in [10, 10_000]:
        received = through_queue([torch.ones(size), torch.ones(size)])[0]
        assert received.untyped_storage().nbytes() == copy.deepcopy(received).untyped_storage().nbytes() == 4 * size
        torch.save(received, file := io.BytesIO())
        assert torch.equal(torch.load(io.BytesIO(file.getvalue())), received)


def test_an_array_stays_valid_when_pytorch_moves_the_storage_under_it():
    received = through_queue(torch.ones(100_000))
    alias = received.numpy()
    with warnings.catch_warnings(action="ignore"):
        received.share_memory_()
    assert in_use() >= alias.nbytes
    through_queue(torch.zeros(100_000))
    assert (alias == 1).all()


def test_a_ferry_tensor_arrives_as_one():
    sent = ferry.empty((2, 3), "M8[s]")
    received = through_queue(sent)
    assert isinstance(received, ferry.Tensor) and (received.dtype, received.data_ptr) == (sent.dtype, sent.data_ptr)


def test_a_send_keeps_the_storage_that_another_thread_replaces():
    tensor, sending = torch.ones(10_000_000), [True]

    def replace():
        while sending:
            tensor.data = torch.ones(10_000_000)

    thread = threading.Thread(target=replace)
    thread.start()
    try:
        assert all(through_queue(tensor).numpy().all() for _ in range(30))
    finally:
        sending.clear()
        thread.join()
