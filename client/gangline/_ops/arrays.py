"""Takes in the caller's arrays, of whatever library, without copying them."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

from gangline._ops.dtypes import bfloat16, name_of
from gangline._ops.memory import HOST, Array, Space

_DLPACK_CUDA = (2, 13)  # device memory and managed memory


def as_list(x: object) -> Sequence[Any]:
    return x if isinstance(x, list | tuple) else [x]


def view_all(objects: Sequence[Any]) -> tuple[Space, list[Array]]:
    """Returns where the arrays live, and a numpy or cupy view of each."""
    on_gpu = [_is_on_gpu(item) for item in objects]
    if not any(on_gpu):
        space, arrays = HOST, [_host_view(item) for item in objects]
    elif all(on_gpu):
        from gangline.cuda._cupy import view_on_gpu

        space, arrays = view_on_gpu(objects)
    else:
        raise ValueError("the arrays of one call must be all in host memory or all on one GPU")
    for array in arrays:
        name_of(array.dtype)
    return space, arrays


def is_tensor(item: object) -> bool:
    return isinstance(item, getattr(sys.modules.get("torch"), "Tensor", ()))


def like(original: object, array: Array) -> Any:
    """Returns `array` as a torch tensor if `original` is one."""
    if not is_tensor(original):
        return array
    torch = sys.modules["torch"]
    if name_of(array.dtype) == "bfloat16":
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)


def bits_of_tensor(tensor: Any) -> tuple[Any, np.dtype[Any] | None]:
    """Returns a tensor that DLPack can carry, and the dtype to view it as, if that differs."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_conj() or tensor.is_neg():
        raise TypeError("sparse tensors and lazy views are not supported; resolve them first")
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16), bfloat16()
    return tensor.detach(), None


def check_writable(space: Space, targets: Sequence[Array], sources: Sequence[Array] = ()) -> None:
    """Refuses targets that are read-only, or that share memory with each other or with a source."""
    marks = [(space.footprint(array), True) for array in targets]
    if not all(mark.flags.writeable for mark, _ in marks):
        raise ValueError("cannot write the result into a read-only array; pass a copy, or use out=")
    marks += [(space.footprint(array), False) for array in sources]
    if len(marks) < 2:
        return
    earlier: list[tuple[int, np.ndarray[Any, Any], bool]] = []
    spans = [(byte_bounds(mark), mark, written) for mark, written in marks]
    for (low, high), mark, written in sorted(spans, key=lambda span: span[0]):
        earlier = [entry for entry in earlier if entry[0] > low]
        if any((written or was) and np.shares_memory(mark, other) for _, other, was in earlier):
            raise ValueError(
                "an array that this call writes shares memory with another of its arrays"
            )
        earlier.append((high, mark, written))


def same_memory(space: Space, a: Array, b: Array) -> bool:
    return (
        a is b or space.footprint(a).__array_interface__ == space.footprint(b).__array_interface__
    )


def _is_on_gpu(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return False
    if is_tensor(item):
        return bool(item.is_cuda)
    if hasattr(item, "__dlpack_device__"):
        return item.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(item, "__cuda_array_interface__")


def _host_view(item: Any) -> np.ndarray[Any, Any]:
    if type(item) is np.ndarray:
        return item
    if isinstance(item, np.ma.MaskedArray):
        raise TypeError("a masked array's mask would be ignored; pass its .filled() or .data")
    if isinstance(item, np.ndarray):
        return np.asarray(item)
    if is_tensor(item):
        tensor, dtype = bits_of_tensor(item)
        array: np.ndarray[Any, Any] = tensor.numpy()
        return array if dtype is None else array.view(dtype)
    if hasattr(item, "__dlpack__"):
        return np.from_dlpack(item)
    try:
        return np.asarray(memoryview(item))
    except TypeError:
        raise TypeError(
            f"expected an array, not {type(item).__name__}; wrap plain numbers in numpy.array()"
        ) from None
