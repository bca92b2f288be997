"""Allocates, copies and transfers the arrays of a snapshot, whether of numpy, cupy or torch.

cupy and torch are optional and slow to load, so neither is imported until an array needs it.
"""

import importlib
import sys
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from gangline._control import codec
from gangline._libraries import Array, bfloat16, is_tensor

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


class ArraySpec(NamedTuple):
    """Everything about an array but its values."""

    library: str
    dtype: str
    shape: tuple[int, ...]
    on_gpu: bool
    requires_grad: bool = False


def is_array(value: object) -> bool:
    cupy_array = getattr(sys.modules.get("cupy"), "ndarray", ())
    return type(value) is np.ndarray or is_tensor(value) or isinstance(value, cupy_array)


def check(array: Array) -> None:
    """Raises TypeError for an array that cannot be rebuilt from its bytes, such as a sparse one."""
    if not is_tensor(array):
        if array.dtype.kind not in "biufc":
            codec.encode(np.empty(0, array.dtype))
    elif array.layout != sys.modules["torch"].strided or array.is_quantized:
        raise TypeError("cannot send a sparse or quantized tensor")
    elif array.device.type not in ("cpu", "cuda"):
        raise TypeError(f"cannot send a tensor on the device {array.device}")


def spec_of(array: Array) -> ArraySpec:
    if is_tensor(array):
        dtype = str(array.dtype).removeprefix("torch.")
        return ArraySpec("torch", dtype, tuple(array.shape), array.is_cuda, array.requires_grad)
    dtype = "bfloat16" if array.dtype.type.__name__ == "bfloat16" else array.dtype.str
    on_gpu = not isinstance(array, np.ndarray)
    return ArraySpec("cupy" if on_gpu else "numpy", dtype, array.shape, on_gpu)


def gpu_of(array: Array) -> int | None:
    """Returns the index of the array's GPU, or None if it is in host memory."""
    if is_tensor(array):
        index: int | None = array.device.index
        return index
    return None if isinstance(array, np.ndarray) else int(array.device.id)


def empty(spec: ArraySpec, gpu: int | None) -> Array:
    """Allocates a contiguous array. One for a GPU goes on `gpu`, or else on the current GPU."""
    library = importlib.import_module(spec.library)
    if spec.library == "torch":
        device = library.device("cuda", gpu) if spec.on_gpu else "cpu"
        return library.empty(spec.shape, dtype=getattr(library, spec.dtype), device=device)
    dtype = bfloat16() if spec.dtype == "bfloat16" else spec.dtype
    if spec.library == "numpy":
        return np.empty(spec.shape, dtype)
    with library.cuda.Device(gpu):
        return library.empty(spec.shape, dtype)


def is_writable(value: object) -> bool:
    return value.flags.writeable if type(value) is np.ndarray else is_array(value)


def copy(target: Array, source: Array) -> None:
    if is_tensor(target):
        target.detach().copy_(source.detach())
    elif isinstance(target, np.ndarray):
        target[...] = source
    else:
        with target.device:
            sys.modules["cupy"].copyto(target, source)


def synchronize(arrays: Iterable[Array]) -> None:
    """Waits for every stream of each GPU that holds one of the arrays."""
    for tensor, gpu in {(is_tensor(array), gpu_of(array)) for array in arrays}:
        if gpu is not None and tensor:
            sys.modules["torch"].cuda.synchronize(gpu)
        elif gpu is not None:
            sys.modules["cupy"].cuda.Device(gpu).synchronize()


def download(array: Array) -> Bytes:
    """Returns the bytes of an array from `empty`: a view of host memory, or a copy from a GPU."""
    if is_tensor(array):
        host = _flat_bytes(array).cpu().numpy()
    else:
        host = array if isinstance(array, np.ndarray) else array.get()
    flat: Bytes = host.reshape(-1).view(np.uint8)
    return flat


def upload(array: Array, data: Bytes) -> None:
    """Copies bytes from the host into an array on a GPU. It is the reverse of `download`."""
    if is_tensor(array):
        _flat_bytes(array).copy_(sys.modules["torch"].from_numpy(data))
    else:
        with array.device:
            array.set(data.view(array.dtype).reshape(array.shape))


def _flat_bytes(tensor: Any) -> Any:
    return tensor.reshape(-1).view(sys.modules["torch"].uint8)
