"""A training loop whose loader is ours, and which is resumed from a checkpoint in the middle of an epoch."""

import torch

import tensorferry as ferry

if __name__ == "__main__":
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    points = torch.randn(4096, 16)
    dataset = torch.utils.data.TensorDataset(points, (points.sum(1) > 0).long())
    loader = ferry.DataLoader(
        dataset, batch_size=64, shuffle=True, num_workers=1, persistent_workers=True, device=device
    )
    model = torch.nn.Linear(16, 2).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)

    def step(inputs, labels):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()

    for number, batch in enumerate(loader, start=1):
        step(*batch)
        if number == 20:
            checkpoint = loader.state_dict()
            break

    loader.load_state_dict(checkpoint)
    remaining = len([step(*batch) for batch in loader])
    accuracy = (model(points.to(device)).argmax(1).cpu() == dataset.tensors[1]).float().mean().item()
    assert remaining == 64 - 20 and accuracy > 0.95
    print(f"resumed with {remaining} batches left; accuracy {accuracy:.1%}")
