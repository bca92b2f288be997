"""Views the GPU arrays of any library as cupy's, where they lie."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from gangline._libraries import Array, is_jax, is_tensor
from gangline.cuda._driver import context_of, device_of
from gangline.cuda._gpu import Caller, cupy, view_of_tensor


def view_on_gpu(objects: Sequence[Any]) -> tuple[Caller, list[Array]]:
    arrays = [_view(item) for item in objects]
    devices = {array.data.device_id for array in arrays if array.size} or {arrays[0].data.device_id}
    if len(devices) > 1:
        raise ValueError(f"the arrays of one call must be on one GPU, not on {sorted(devices)}")
    if len({is_tensor(item) for item in objects}) > 1:
        raise ValueError("torch and cupy each have a stream of their own; use one kind in a call")
    return Caller(devices.pop(), is_tensor(objects[0])), arrays


def _view(item: Any) -> Array:
    """For another library's array, cupy itself orders its current stream after that library's."""
    if isinstance(item, cupy.ndarray):
        return item
    if is_tensor(item):
        return view_of_tensor(item)
    if hasattr(item, "__dlpack__"):
        with context_of(item.__dlpack_device__()[1]):
            return cupy.from_dlpack(item)
    if not (address := item.__cuda_array_interface__["data"][0]):
        return cupy.asarray(item)  # it is empty, and on no particular device
    # With any other device current, cupy would make a copy, and the result would go into that.
    with context_of(device_of(address)):
        return cupy.asarray(item)


def footprints(arrays: Sequence[Array], objects: Sequence[Any]) -> list[np.ndarray[Any, Any]]:
    """Replaces each view with a numpy array of its address and layout, which must never be read.

    `arrays` are the views of `objects`, in order, and any numpy arrays among them stay.
    """
    originals = iter(objects)
    return [a if isinstance(a, np.ndarray) else _footprint(a, next(originals)) for a in arrays]


def _footprint(array: Array, original: Any) -> np.ndarray[Any, Any]:
    layout = {
        "version": 3,
        "data": (array.data.ptr or 1, _is_read_only(original)),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"|V{array.dtype.itemsize}",
    }
    dtype: np.dtype[Any] = array.dtype
    return np.asarray(SimpleNamespace(__array_interface__=layout)).view(dtype)


def _is_read_only(item: Any) -> bool:
    if isinstance(item, cupy.ndarray) or is_tensor(item):
        return False
    if is_jax(item):
        return True
    return bool(getattr(item, "__cuda_array_interface__", {"data": (0, False)})["data"][1])
