"""Tensors that grow with the samples or the model's depth, kept on disk so that memory does not."""

import math
import mmap
import os
import tempfile
from collections.abc import Hashable
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

_MEMORY_ALLOWANCE = 320 * 2**20


def file_backed_zeros(folder: Path | None, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """A tensor that the kernel may page out. Its file goes when it does."""
    size = dtype.itemsize * math.prod(shape)
    with tempfile.TemporaryFile(dir=folder) as file:
        # Reserved now, a full disk is an error here and not a SIGBUS later.
        os.posix_fallocate(file.fileno(), 0, size)
        return torch.frombuffer(mmap.mmap(file.fileno(), size), dtype=dtype).view(shape)


class SpillStore:
    """float32 tensors by key. The first ones stay in memory; past an allowance they go to one file."""

    def __init__(self, folder: Path, memory: int = _MEMORY_ALLOWANCE) -> None:
        self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
        self._folder, self._free_memory = folder, memory
        self._held: dict[Hashable, Tensor] = {}
        self._places: dict[tuple[Hashable, torch.Size], int] = {}
        self._shapes: dict[Hashable, torch.Size] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._held.clear()
        self._file.close()

    def zeros(self, *shape: int) -> Tensor:
        """One that is too large to read whole, in a file of its own."""
        return file_backed_zeros(self._folder, *shape)

    def __setitem__(self, key: Hashable, tensor: Tensor) -> None:
        if key in self._held:
            self._free_memory += self._held.pop(key).nbytes
        if tensor.nbytes <= self._free_memory:
            self._free_memory -= tensor.nbytes
            self._held[key] = tensor
            return
        self._shapes[key] = tensor.shape
        self._file.seek(self._places.setdefault((key, tensor.shape), self._file.seek(0, os.SEEK_END)))
        self._file.write(tensor.contiguous().numpy().data)

    def __getitem__(self, key: Hashable) -> Tensor:
        """Do not change the tensor in place: it may be the one that is held."""
        if key in self._held:
            return self._held[key]
        tensor = torch.empty(self._shapes[key])
        self._file.seek(self._places[key, tensor.shape])
        self._file.readinto(tensor.numpy().data)
        return tensor
