"""Recognises the arrays of cupy, PyTorch and JAX, and the dtype of ml_dtypes.

These libraries are optional or slow to load, so nothing here imports one before it is needed.
"""

import sys
from typing import Any

import numpy as np

Array = Any  # a numpy array, or a cupy array on a GPU


def bfloat16() -> np.dtype[Any]:
    import ml_dtypes

    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def dtype_named(name: str) -> np.dtype[Any]:
    return bfloat16() if name == "bfloat16" else np.dtype(name)


def is_tensor(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_cupy(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get("cupy"), "ndarray", ()))


def is_jax(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get("jax"), "Array", ()))


def bits_of_tensor(tensor: Any) -> tuple[Any, np.dtype[Any] | None]:
    """Returns a tensor that numpy and cupy can take, and any other dtype to view it as."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise TypeError("sparse tensors and lazy views are not supported; resolve them first")
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16), bfloat16()
    return tensor.detach(), None


def as_tensor(array: Array) -> Any:
    """Returns a tensor that shares a numpy array's memory."""
    import torch

    if array.dtype.name == "bfloat16":
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)
