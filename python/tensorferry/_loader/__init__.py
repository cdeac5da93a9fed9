"""The DataLoader: PyTorch's front, with our workers behind it."""

from .loader import DataLoader

__all__ = ["DataLoader"]
