"""Real training runs give the same losses on our engine as on PyTorch's, and prove that ours ran."""

import gc
import itertools
import multiprocessing
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset

import reuse
import tensorferry as ferry
from helpers import ON_LOOPBACK, PATIENCE, WINDOWS, torchrun
from loading import seed_everything

pytestmark = [
    pytest.mark.timeout(900),
    pytest.mark.filterwarnings("ignore"),
    pytest.mark.usefixtures("quick_workers"),
]


def on_our_worker():
    frame = sys._getframe()
    while frame is not None and frame.f_globals["__name__"] != "tensorferry._loader.worker":
        frame = frame.f_back
    return frame is not None


class Regression(Dataset):
    def __len__(self):
        return 64

    def __getitem__(self, index):
        inputs = torch.rand(4) + index / 64
        return inputs, inputs.sum(), on_our_worker()


def step(model, batch, log):
    inputs, targets, is_ours = batch
    loss = (model(inputs).flatten() - targets).square().mean()
    log.append((loss.item(), bool(is_ours.all())))
    return loss


def train(model, loader, log, epochs=2, backward=torch.Tensor.backward):
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(epochs):
        for batch in loader:
            optimiser.zero_grad()
            backward(step(model, batch, log))
            optimiser.step()


def assert_same_losses(fit):
    """`fit` takes a loader class and a log, to which it adds each loss and whether our engine made the batch."""
    logs = {DataLoader: [], ferry.DataLoader: []}
    for cls, log in logs.items():
        seed_everything(0)
        fit(cls, log)
    assert len(logs[DataLoader]) >= 8 and logs[ferry.DataLoader] == [(loss, True) for loss, _ in logs[DataLoader]]
    assert not any(is_ours for _, is_ours in logs[DataLoader])


def lightning_run(loader, log, folder, epochs, checkpoint=None, **options):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.linear = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            return step(self.linear, batch, log)

        def predict_step(self, batch):
            return bool(batch[2].all())

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        default_root_dir=folder,
        logger=False,
        enable_progress_bar=False,
        **options,
    )
    trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
    return trainer, model


def test_lightning(tmp_path):
    def fit(cls, log):
        loader = cls(Regression(), batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)
        trainer, model = lightning_run(loader, log, tmp_path, 2)
        # Prediction rebuilds the loader around a sampler of Lightning's.
        assert trainer.predict(model, loader) == [cls is ferry.DataLoader] * 8

    assert_same_losses(fit)


@pytest.mark.parametrize("options", [{}, {"seed_per_sample": True, "persistent_workers": True}], ids=str)
def test_lightning_resumes_in_mid_epoch_with_the_undisturbed_losses(tmp_path, options):
    from lightning.pytorch.callbacks import ModelCheckpoint

    whole, rest, saver = [], [], ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=11, save_top_k=-1)
    for seed, log, checkpoint in [(0, whole, None), (1, rest, tmp_path / "step=11.ckpt")]:
        seed_everything(seed)
        sampler = None if options else torch.utils.data.DistributedSampler(Regression(), num_replicas=1, rank=0)
        loader = ferry.DataLoader(Regression(), 8, bool(options), sampler, num_workers=2, **options)
        lightning_run(loader, log, tmp_path, 3, checkpoint, callbacks=[saver])
    assert len(whole) == 24 and rest == whole[11:]


def test_accelerate():
    from accelerate import Accelerator

    def fit(cls, log):
        accelerator = Accelerator(cpu=True)
        model, loader = accelerator.prepare(torch.nn.Linear(4, 1), cls(Regression(), 8, shuffle=True, num_workers=2))
        train(model, loader, log, backward=accelerator.backward)

    assert_same_losses(fit)
    ours = ferry.DataLoader([0, 1, 2], collate_fn=torch.tensor, seed_per_sample=True)
    assert len(list(Accelerator(cpu=True).prepare(ours))) == ours.stats()["batches"] == 3


def collate(samples):
    from transformers import default_data_collator

    return default_data_collator(samples) | {"is_ours": torch.tensor(on_our_worker())}


def test_the_hugging_face_trainer_after_install(tmp_path):
    import datasets
    import transformers

    tokens = np.random.default_rng(0).integers(50, size=(64, 12))
    data = datasets.Dataset.from_dict({"input_ids": tokens, "labels": tokens[:, 0] % 2})
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}

    def fit(cls, log):
        class Trainer(transformers.Trainer):
            def compute_loss(self, model, inputs, **options):
                is_ours = bool(inputs.pop("is_ours"))
                loss = super().compute_loss(model, inputs, **options)
                log.append((loss.item(), is_ours))
                return loss

        model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=50, **sizes))
        options = {"num_train_epochs": 2, "dataloader_num_workers": 2, "use_cpu": True, "save_strategy": "no"}
        arguments = transformers.TrainingArguments(tmp_path, report_to=[], disable_tqdm=True, **options)
        if cls is ferry.DataLoader:
            ferry.install()
        try:
            Trainer(model, arguments, collate, data).train()
        finally:
            ferry.uninstall()

    assert_same_losses(fit)


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
@pytest.mark.parametrize("delivered", [4, 12, None])
def test_a_hugging_face_iterable_resumes_once_and_not_in_every_epoch(delivered, options):
    import datasets

    loader, resumed = (
        ferry.DataLoader(datasets.Dataset.from_dict({"x": range(12)}).to_iterable_dataset(2), **options)
        for _ in range(2)
    )
    list(itertools.islice(loader, delivered))
    resumed.load_state_dict(loader.state_dict())
    epochs = [[int(batch["x"]) for batch in resumed] for _ in range(3)]
    assert epochs == [list(range((delivered or 0) % 12, 12)), list(range(12)), list(range(12))]


def marked(label):
    return label, on_our_worker()


def test_image_folder_on_jpeg_files(tmp_path):
    from PIL import Image
    from torchvision import datasets, transforms

    for index in range(32):
        (tmp_path / f"class{index % 2}").mkdir(exist_ok=True)
        pixels = np.random.default_rng(index).integers(256, size=(50 + index, 60, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(tmp_path / f"class{index % 2}/{index}.jpg")
    augment = transforms.Compose(
        [transforms.RandomResizedCrop(32), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    )

    def fit(cls, log):
        folder = datasets.ImageFolder(tmp_path, augment, marked)
        loader = cls(folder, batch_size=8, shuffle=True, num_workers=2)
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 1, 32), torch.nn.Tanh())
        train(model, ((images, *rest) for _ in range(2) for images, rest in loader), log, epochs=1)

    assert_same_losses(fit)


def one_rank():
    if WINDOWS:
        multiprocessing.context._default_context._actual_context = reuse.Reusing()
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", world_size=2, rank=int(os.environ["RANK"]))

    def fit(cls, log):
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
        sampler = torch.utils.data.DistributedSampler(Regression())
        loader = cls(Regression(), batch_size=8, sampler=sampler, num_workers=2)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            train(model, loader, log, epochs=1)

    assert_same_losses(fit)
    print(f"rank {torch.distributed.get_rank()} agrees", flush=True)
    # A model that is left would keep the group, whose threads can abort an interpreter that is ending.
    gc.collect()
    torch.distributed.destroy_process_group()
    reuse.end_interpreters()


def test_ddp_under_torchrun(tmp_path):
    command = [*torchrun(tmp_path, 2), Path(__file__), tmp_path / "ranks"]
    patience = PATIENCE * (4 if WINDOWS else 1)
    result = subprocess.run(command, env=os.environ | ON_LOOPBACK, capture_output=True, text=True, timeout=patience)
    assert "rank 0 agrees" in result.stdout and "rank 1 agrees" in result.stdout, result.stderr


if __name__ == "__main__":
    one_rank()
