"""Wrapping and exporting memory, on the host and on a real GPU."""

import array
import ctypes
import io
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch

import tensorferry as ferry
from helpers import PATIENCE, SPAWN, eventually, finish, isolated, run, start


class Legacy:
    """A producer from before DLPack 1.0."""

    def __init__(self, source):
        self.source, self.__dlpack_device__ = source, source.__dlpack_device__

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()


@pytest.mark.parametrize("wrap", [lambda a: a, torch.from_numpy, memoryview, Legacy, lambda a: a.__dlpack__()])
@pytest.mark.parametrize("view", [lambda a: a, lambda a: a.T[1:], lambda a: a[1, 2, ...], lambda a: a[:0]])
def test_every_protocol_wraps_without_a_copy(wrap, view):
    source = view(np.arange(12, dtype=np.int16).reshape(3, 4))
    tensor = ferry.asarray(wrap(source), copy=False)
    assert (tensor.shape, tensor.dtype, tensor.device) == (source.shape, "int16", "cpu") and ferry.asarray(
        tensor
    ) is tensor
    source += 1
    exports = [tensor.numpy(), tensor.torch(), np.from_dlpack(tensor), torch.from_dlpack(tensor), memoryview(tensor)]
    copied = ferry.asarray(tensor, copy=True)
    before = source.tolist()
    source += 1
    assert [export.tolist() for export in exports] == [source.tolist()] * 5 and copied.numpy().tolist() == before


@pytest.mark.parametrize(
    ("source", "dtype", "readonly"),
    [
        (b"ab", "uint8", True),
        (bytearray(2), "uint8", False),
        (array.array("d", [1, 2]), "float64", False),
        ((ctypes.c_int32 * 2)(), "int32", False),
        (memoryview(np.ones(2, ">i4")), ">i4", False),
        (np.ones(2, ml_dtypes.bfloat16), "bfloat16", False),
        (np.ones(2, "M8[s]"), "datetime64[s]", False),
        (torch.nn.Parameter(torch.ones(2)), "float32", False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_dtypes_of_other_sources(source, dtype, readonly):
    tensor = ferry.asarray(source)
    assert (tensor.shape, tensor.dtype, tensor.readonly) == ((2,), dtype, readonly)


def test_bfloat16_passes_between_numpy_and_torch():
    assert ferry.asarray(np.array([1.5], ml_dtypes.bfloat16)).torch().tolist() == [1.5]
    assert np.asarray(ferry.asarray(torch.tensor([2.5], dtype=torch.bfloat16))).tolist() == [2.5]


def test_the_source_lives_as_long_as_any_export():
    source = np.ones(3)
    alive, export = weakref.ref(source), ferry.asarray(source).torch()
    del source
    assert alive() is not None
    del export
    assert alive() is None
    buffer = bytearray(4)
    tensor = ferry.asarray(buffer)
    with pytest.raises(BufferError):
        buffer.extend(bytes(tensor))


@pytest.mark.parametrize(
    "source", [np.broadcast_to(np.arange(3), (3,)), np.arange(3)[::-1]], ids=["read-only", "reversed"]
)
def test_torch_gets_a_copy_of_what_it_cannot_honour(source):
    tensor, before = ferry.asarray(source), source.tolist()
    for export in [tensor.torch(), torch.from_dlpack(tensor)]:
        assert export.tolist() == before
        export += 1
    assert source.tolist() == before
    with pytest.raises(ValueError, match="copy=False"):
        tensor.torch(copy=False)
    with pytest.raises(BufferError, match="copy=False"):
        torch.from_dlpack(tensor, copy=False)
    for export in [tensor.numpy(), np.from_dlpack(tensor), np.asarray(tensor)]:
        assert np.shares_memory(export, source) and export.flags.writeable == source.flags.writeable


def test_the_buffer_protocol_refuses_what_it_cannot_give():
    assert io.BytesIO(b"\1\2").readinto(tensor := ferry.empty(2, "uint8")) == 2 and bytes(tensor) == b"\1\2"
    with pytest.raises(TypeError):
        io.BytesIO(b"\1").readinto(ferry.asarray(b"\0"))
    with pytest.raises(BufferError, match="contiguous"):
        io.BytesIO().write(ferry.asarray(np.ones(4)[::2]))
    assert not hasattr(tensor, "__cuda_array_interface__")


def test_a_conjugate_view_is_resolved():
    source = torch.tensor([1 + 2j]).conj()
    assert ferry.asarray(source).numpy().tolist() == [1 - 2j]
    with pytest.raises(ValueError, match="copy=False"):
        ferry.asarray(source, copy=False)


@pytest.mark.parametrize(
    ("source", "error", "text"),
    [
        ([1, 2], TypeError, "list"),
        (np.array([None]), TypeError, "Python objects"),
        (np.ma.masked_array([1], mask=[True]), ValueError, "mask"),
        (torch.eye(2).to_sparse(), TypeError, "sparse"),
        (torch.empty(1, device="meta"), TypeError, "meta"),
        (type("Broken", (), {"__cuda_array_interface__": [1]})(), TypeError, "must be a dict"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_cannot_be_wrapped_is_named(source, error, text):
    with pytest.raises(error, match=text):
        ferry.asarray(source)


def test_jax_exchanges_host_memory():
    run("""
        import jax, jax.numpy as jnp
        source = jnp.arange(100.0)
        assert ferry.asarray(source, device=source.device).data_ptr == source.unsafe_buffer_pointer()
        tensor = ferry.asarray(source, copy=True)
        assert jnp.from_dlpack(tensor).unsafe_buffer_pointer() == tensor.data_ptr
    """, JAX_PLATFORMS="cpu")  # fmt: skip


@pytest.mark.gpu
@isolated()
def test_import_discovery_and_guards_create_no_context():
    import driver
    from helpers import exit_code, fork

    assert ferry.cuda.device_count() >= 1
    with ferry.cuda.device(0):
        ferry.cuda.set_device("cuda:0")
        assert ferry.cuda.current_device() == 0 and ferry.cuda.active_contexts() == []
    assert exit_code(fork(lambda: torch.ones(1, device="cuda").item())) == 0
    driver.call("cuInit", 0)
    with ferry.cuda.device(0):
        assert ferry.cuda.device_count() >= 1 and ferry.cuda.active_contexts() == [] and not driver.is_active(0)
    torch.ones(1, device="cuda")
    assert ferry.cuda.active_contexts() == [0]


@pytest.mark.gpu
@isolated(XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_every_pair_of_libraries_exchanges_gpu_memory_behind_a_late_stream():
    import cupy
    import jax

    import driver

    jax.config.update("jax_enable_x64", True)
    side = torch.cuda.Stream()
    # Long enough to be running when its result is exported.
    slowly = jax.jit(
        lambda bytes_, x: bytes_ + (jax.lax.fori_loop(0, 12, lambda _, x: x @ x, x)[0, 0] > 1).astype("uint8")
    )
    identity = jax.numpy.eye(4096, dtype="float32")

    def late_copy(target, source, stream):
        with driver.context(0):
            driver.delay(stream, 0.03)
            driver.call("cuMemcpyAsync", target, source.data_ptr(), source.nbytes, stream)

    def from_torch(raw, name):
        target = torch.zeros_like(raw)
        torch.cuda.synchronize()
        late_copy(target.data_ptr(), raw, side.cuda_stream)
        with side:
            return ferry.asarray(target.view(getattr(torch, name))), target.data_ptr()

    def from_cupy(raw, name):
        target = cupy.zeros(raw.nbytes // np.dtype(name).itemsize, name)
        torch.cuda.synchronize()
        with cupy.cuda.Stream(non_blocking=True) as stream:
            late_copy(target.data.ptr, raw, stream.ptr)
            return ferry.asarray(target), target.data.ptr

    def from_jax(raw, name):
        target = slowly(jax.numpy.asarray(raw.cpu().numpy()), identity).view(name)
        return ferry.asarray(target), target.unsafe_buffer_pointer

    def to_torch(tensor):
        with torch.cuda.Stream():
            views = [tensor.torch(), torch.from_dlpack(tensor)]
            return {view.data_ptr() for view in views}, views[0].view(torch.uint8).cpu().numpy().tobytes()

    def to_cupy(tensor):
        with cupy.cuda.Stream(non_blocking=True):
            views = [cupy.from_dlpack(tensor), *([cupy.asarray(tensor)] if tensor.dtype != "bfloat16" else [])]
            return {view.data.ptr for view in views}, views[0].get().tobytes()

    def to_jax(tensor):
        view = jax.numpy.from_dlpack(tensor)
        return {view.unsafe_buffer_pointer()}, np.asarray(view).tobytes()

    def cupy_has(name):
        try:
            # It can hold some more, such as float8, but neither computes with them nor imports them.
            return cupy.from_dlpack(cupy.empty(1, name)).dtype.name == name
        except (TypeError, ValueError, BufferError):
            return False

    has = {"torch": lambda name: hasattr(torch, name), "cupy": cupy_has, "jax": lambda name: hasattr(jax.numpy, name)}
    producers, consumers = (
        zip(has, [from_torch, from_cupy, from_jax], strict=True),
        dict(zip(has, [to_torch, to_cupy, to_jax], strict=True)),
    )
    raw, pairs = torch.randint(2, (256,), dtype=torch.uint8, device="cuda"), 0
    for producer, produce in producers:
        for consumer, consume in consumers.items():
            for name in sorted(
                name for name in ferry._native.dtype_names() if has[producer](name) and has[consumer](name)
            ):
                tensor, address = produce(raw, name)
                addresses, data = consume(tensor)
                assert data == raw.cpu().numpy().tobytes() and tensor.dtype == name, (producer, consumer, name)
                assert addresses == {address() if callable(address) else address}, (producer, consumer, name)
                pairs += 1
    assert pairs >= 9 * 14


@pytest.mark.gpu
def test_a_host_pointer_given_as_gpu_memory_leaves_no_error_behind():
    from driver import Exporter

    for host in [torch.ones(4), torch.ones(4).pin_memory()]:
        with pytest.raises(ValueError, match="'data'"):
            ferry.asarray(Exporter(host.data_ptr(), (4,)))
    source = torch.arange(4, dtype=torch.int32, device="cuda")
    tensor = ferry.asarray(Exporter(source.data_ptr(), (4,)), device=0)
    assert tensor.data_ptr == source.data_ptr() and torch.as_tensor(tensor, device="cuda").add(1).tolist() == [
        1,
        2,
        3,
        4,
    ]


def alias_pool_tensor(q, back):
    whole, part = q.get(timeout=PATIENCE)
    part += 1
    back.put(part)
    del part
    q.get(timeout=PATIENCE)
    assert whole.tolist() == [5] * 500 + [6] * 500


@pytest.mark.gpu
@pytest.mark.parametrize("settings", ["expandable_segments:False", "expandable_segments:True"])
@pytest.mark.aliasing
@isolated()
def test_a_pool_tensor_is_aliased_and_outlives_its_senders_use_of_it(settings):
    import os

    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = settings
    pool, q, back = ferry.cuda.mem_pool(), ferry.Queue(), ferry.Queue()
    reader = start(alias_pool_tensor, q, back, context=SPAWN)
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.ones(1000, device="cuda") * 5
    address, used = tensor.data_ptr(), ferry.stats()["device_bytes_in_use"]
    assert ferry.share(tensor).data_ptr() == address and tensor.is_shared()
    q.put((tensor, tensor[500:]))
    assert back.get(timeout=PATIENCE).data_ptr() == address + 2000 and tensor.sum() == 5500
    assert ferry.stats()["device_bytes_in_use"] == used
    del tensor

    def more():
        ferry.stats()
        with torch.cuda.use_mem_pool(pool):
            return [tensor.data_ptr() for tensor in [torch.zeros(1000, device="cuda") for _ in range(20)]]

    assert address not in more()
    torch.cuda.synchronize()
    q.put("check")
    finish(reader)
    eventually(lambda: address in more())
    ordinary = torch.arange(5.0, device="cuda")
    q.put(ordinary[::2])
    assert q.get(device="cpu").tolist() == [0, 2, 4]
    pool = None
    torch.cuda.empty_cache()
    eventually(lambda: ferry.stats()["device_bytes_in_use"] == 0)


@pytest.mark.gpu
@isolated(XLA_PYTHON_CLIENT_PREALLOCATE="false")
def test_get_delivers_every_librarys_arrays_on_the_device_asked_for():
    import cupy
    import jax

    q, cpu = ferry.Queue(), jax.devices("cpu")[0]
    q.put([torch.ones(2), torch.nn.Parameter(torch.ones(1 << 20)), jax.device_put(np.ones(2, "f4"), cpu), np.ones(2)])
    small, parameter, from_jax, from_numpy = q.get(device=cupy.cuda.Device(0))
    assert small.is_cuda and parameter.is_cuda and from_jax.device.platform == "gpu" and type(from_numpy) is np.ndarray
    q.put([small, parameter, from_jax, cupy.asarray(np.ones(2))])
    received = q.get(device=cpu)
    assert [type(each) for each in received] == [type(each) for each in [small, parameter, from_jax, from_numpy]]
    assert received[2].device == cpu and all(each.sum() == len(each) for each in received) and received[1].is_cpu
