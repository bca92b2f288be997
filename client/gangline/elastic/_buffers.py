"""Allocates, copies and transfers the arrays of a snapshot, whether of numpy, cupy or torch.

cupy and torch are optional and slow to load, so neither is imported until an array needs it.
"""

import importlib
import sys
from collections.abc import Iterable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import numpy as np

from gangline._libraries import Array, is_cupy, is_tensor

Bytes = np.ndarray[Any, np.dtype[np.uint8]]


class Lazy(TypeError):
    """The tensor has no values until its module has been called."""


class ArraySpec(NamedTuple):
    """Everything about an array but its values."""

    library: str
    dtype: str
    shape: tuple[int, ...]
    on_gpu: bool
    requires_grad: bool = False

    def fits(self, other: "ArraySpec") -> bool:
        """Whether an array like this one can be overwritten with one like the other."""
        return (self.library, self.dtype, self.shape) == (other.library, other.dtype, other.shape)


def is_array(value: object) -> bool:
    return type(value) is np.ndarray or is_tensor(value) or is_cupy(value)


def check(array: Array) -> None:
    """Raises TypeError for an array that cannot be rebuilt from its bytes, such as a sparse one."""
    if not is_tensor(array):
        if array.dtype.kind not in "biufcmMSU" and not _is_of_ml_dtypes(array.dtype):
            raise TypeError(f"cannot keep an array of dtype {array.dtype}")
        return
    torch, kind = sys.modules["torch"], type(array)
    if kind not in (torch.Tensor, torch.nn.Parameter):
        if any(base.__name__ in ("DTensor", "ShardedTensor") for base in kind.__mro__):
            raise TypeError(
                f"cannot keep a {kind.__name__}, such as FSDP makes: each member has only a shard "
                "of it, which is lost with that member. Save it with torch.distributed.checkpoint, "
                "and restart the whole gang with `gangline run --max-restarts`"
            )
        if torch.nn.parameter.is_lazy(array):
            raise Lazy(f"cannot keep an {kind.__name__}; call the lazy module once first")
        if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            name = f"{kind.__module__}.{kind.__qualname__}"
            raise TypeError(f"cannot keep a {name}, whose __torch_dispatch__ hides its bytes")
    if array.layout != torch.strided or array.is_quantized or array.is_nested:
        raise TypeError("cannot keep a sparse, quantized or nested tensor")
    if array.device.type not in ("cpu", "cuda"):
        raise TypeError(f"cannot keep a tensor on the device {array.device}")


def name_of_dtype(dtype: np.dtype[Any]) -> str:
    return dtype.name if _is_of_ml_dtypes(dtype) else dtype.str


def dtype_of(name: str) -> np.dtype[Any]:
    """Undoes `name_of_dtype`. The name may come from a file, so no dtype of pointers is made."""
    if name[0].isalpha():
        importlib.import_module("ml_dtypes")  # which teaches numpy its names
    if (dtype := np.dtype(name)).hasobject:
        raise TypeError(f"cannot keep an array of dtype {dtype}")
    return dtype


def plain_dtype(spec: ArraySpec) -> str:
    """Returns the dtype's usual name, such as "float32", which the libraries share."""
    return spec.dtype if spec.library == "torch" else str(dtype_of(spec.dtype))


def torch_dtype(name: str) -> Any:
    torch = importlib.import_module("torch")
    if not isinstance(dtype := vars(torch).get(name), torch.dtype):
        raise TypeError(f"this version of PyTorch has no dtype named {name!r}")
    return dtype


def spec_of(array: Array) -> ArraySpec:
    if is_tensor(array):
        dtype = str(array.dtype).removeprefix("torch.")
        return ArraySpec("torch", dtype, tuple(array.shape), array.is_cuda, array.requires_grad)
    on_gpu = not isinstance(array, np.ndarray)
    return ArraySpec("cupy" if on_gpu else "numpy", name_of_dtype(array.dtype), array.shape, on_gpu)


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
        return library.empty(spec.shape, dtype=torch_dtype(spec.dtype), device=device)
    dtype = dtype_of(spec.dtype)
    if spec.library == "numpy":
        return np.empty(spec.shape, dtype)
    with _current(library.cuda.Device(gpu).id):
        return library.empty(spec.shape, dtype)


def is_writable(value: object) -> bool:
    return value.flags.writeable if type(value) is np.ndarray else is_array(value)


def copy(target: Array, source: Array) -> None:
    if is_tensor(target):
        target.detach().copy_(source.detach())
    elif isinstance(target, np.ndarray):
        target[...] = source
    else:
        with _current(target.device.id):
            sys.modules["cupy"].copyto(target, source)


def synchronize(arrays: Iterable[Array]) -> None:
    """Waits for every stream of each GPU that holds one of the arrays."""
    for tensor, gpu in {(is_tensor(array), gpu_of(array)) for array in arrays}:
        if gpu is not None and tensor:
            sys.modules["torch"].cuda.synchronize(gpu)
        elif gpu is not None:
            with _current(gpu):
                sys.modules["cupy"].cuda.runtime.deviceSynchronize()


def download(array: Array) -> Bytes:
    """Returns the bytes of an array from `empty`: a view of host memory, or a copy from a GPU."""
    if is_tensor(array):
        host = _flat_bytes(array).cpu().numpy()
    elif isinstance(array, np.ndarray):
        host = array
    else:
        with _current(array.device.id):
            host = array.get()
    flat: Bytes = host.reshape(-1).view(np.uint8)
    return flat


def upload(array: Array, data: Bytes) -> None:
    """Copies bytes from the host into an array from `empty`. It is the reverse of `download`."""
    if data.size != array.nbytes:  # a checkpoint can claim any shape, and numpy would broadcast
        raise ValueError(f"an array of shape {list(array.shape)} cannot have {data.size} bytes")
    if gpu_of(array) is None:
        download(array)[:] = data
    elif is_tensor(array):
        _flat_bytes(array).copy_(sys.modules["torch"].from_numpy(data))
    else:
        with _current(array.device.id):
            array.set(data.view(array.dtype).reshape(array.shape))


def _current(gpu: int) -> AbstractContextManager[None]:
    """Unlike cupy's `with device`, this makes no context on the first GPU when it is left."""
    from gangline.cuda._driver import context_of

    return context_of(gpu)


def _is_of_ml_dtypes(dtype: np.dtype[Any]) -> bool:
    return dtype.type.__module__ == "ml_dtypes"


def _flat_bytes(tensor: Any) -> Any:
    return tensor.reshape(-1).view(sys.modules["torch"].uint8)
