"""Each private name of PyTorch that we use still does what we take it to do."""

import multiprocessing
import os

import pytest
import torch

import tensorferry as ferry
from helpers import isolated
from tensorferry._libraries import torch_seams as seams
from tensorferry._loader import seams as loader_seams


def test_storage_users_counts_tensors():
    tensor = torch.ones(4)
    storage = tensor.untyped_storage()
    assert storage is tensor.untyped_storage() and seams.storage_users(storage) == 1
    view = tensor[1:]
    assert seams.storage_users(storage) == 2 and seams.base(view) is tensor and seams.has_storage(view)


def test_tensor_users_counts_views_and_exports():
    tensor = torch.ones(4)
    assert seams.tensor_users(tensor) == 0
    users = [tensor[1:], tensor.__dlpack__()]
    assert seams.tensor_users(tensor) == len(users)


def test_lending_to_numpy_makes_a_storage_unresizable():
    tensor = torch.ones(4)
    assert tensor.untyped_storage().resizable()
    tensor.numpy()
    assert not tensor.untyped_storage().resizable()


def test_a_lazy_clone_keeps_the_memory_that_sharing_leaves():
    tensor = torch.ones(4)
    address, clone = tensor.numpy().ctypes.data, seams.lazy_clone(tensor)
    tensor.share_memory_().add_(1)
    assert clone.data_ptr() == address != tensor.data_ptr() and clone.tolist() == [1] * 4


def test_subclasses_can_be_kept_from_intercepting_calls():
    with seams.as_plain_tensors():
        assert torch.nn.UninitializedParameter().untyped_storage().nbytes() == 0


def test_lazy_zeros_are_recognised():
    assert seams.is_lazy_zero(torch._efficientzerotensor(2)) and not seams.is_lazy_zero(torch.zeros(2))


@pytest.mark.posix("descriptors")
def test_pytorchs_shared_memory_has_a_descriptor_that_maps_again():
    storage = torch.ones(4, dtype=torch.uint8).untyped_storage()
    assert not seams.is_shared_by_torch(storage)
    assert seams.is_shared_by_torch(storage.share_memory_())
    descriptor = os.dup(seams.shared_descriptor(storage))
    seams.map_descriptor(descriptor, 4).fill_(7)
    os.close(descriptor)
    assert storage.tolist() == [7] * 4


def test_typed_storages_and_the_negative_bit():
    storage = torch.ones(1).untyped_storage()
    assert seams.untyped(seams.typed(storage, torch.float32)) is storage
    assert seams.flip_neg(torch.ones(1)).is_neg() and not seams.flip_neg(seams.flip_neg(torch.ones(1))).is_neg()


def test_default_collation_goes_through_our_entries_only_while_we_fetch():
    samples = [torch.ones(1 << 20)] * 2
    assert torch.utils.data.default_collate(samples).untyped_storage().resizable()
    for batch in [*ferry.DataLoader(samples, 2), *ferry.DataLoader([sample.numpy() for sample in samples], 2)]:
        assert ferry.asarray(batch)._is_in_arena()


def test_pytorch_asks_the_loader_for_its_iterator_and_describes_it():
    loader = torch.utils.data.DataLoader(range(4), batch_size=2)
    assert loader_seams.describe(loader) == (False, loader.batch_sampler, None) and loader_seams.rank() == 0
    assert type(iter(loader)).__name__ == "_SingleProcessDataLoaderIter"
    iterator = iter(ferry.DataLoader(range(4), num_workers=1))
    assert isinstance(iterator, torch.utils.data.dataloader._MultiProcessingDataLoaderIter)
    iterator._shutdown_workers()
    assert not multiprocessing.active_children()


def test_a_sparse_tensors_parts_are_given_as_they_are():
    tensor = torch.sparse_coo_tensor([[1, 1]], [2.0, 3.0], check_invariants=True)
    assert [part.tolist() for part in seams.coo_parts(tensor)] == [[[1, 1]], [2.0, 3.0]]


def test_native_code_gets_the_exchange_table_and_a_test_for_pytorchs_shared_memory():
    table, is_shared = seams.for_native_code()
    assert "dlpack_exchange_api" in repr(table) and not is_shared(torch.ones(1).untyped_storage())


@pytest.mark.gpu
@isolated()
def test_a_storage_that_pytorch_has_sent_counts_as_exported():
    storage = torch.ones(4, device="cuda").untyped_storage()
    assert not seams.is_exported(storage)
    storage._share_cuda_()
    assert seams.is_exported(storage)
