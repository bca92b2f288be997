"""Array intake: turns arguments that the engine cannot read into numpy arrays that it can.

The engine reads numpy arrays, CPU tensors and flat lists of them by itself, and asks `convert` for
anything else. Arrays are viewed where they lie and never copied. Numbers and JAX arrays cannot be
changed, so a call that works in place gets a copy of each, from which `values` makes the result.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gangline import _native
from gangline._control.membership import Membership
from gangline._libraries import Array, bits_of_tensor, is_cupy, is_jax, is_tensor
from gangline._ops import values
from gangline._ops.containers import Flattened, digest

_DLPACK_CUDA = (2, 13)  # device memory and managed memory
_MOST_UNSHARED = 16 << 10  # bytes; an array this small goes through the pipe even if it is shared


@dataclass(slots=True)
class Converted:
    """The arguments of one call, as the engine takes them."""

    inputs: list[Array]
    outputs: list[Array]
    structure: int  # a digest of the containers, which must be the same on all members
    tensors: bool  # whether new arrays should come back as tensors
    device: Any  # a `GpuCall`, or None. With one, the engine never reads the arrays' memory
    result: Callable[[], Any]  # gives the return value of a call that has made no new array


def convert(
    membership: Membership, x: Any, out: Any, containers: bool, op: str, reduces: bool
) -> Converted:
    """`containers` says whether this kind of call takes numbers and nested containers.

    Whatever this raises counts as a bad argument, and leaves the generation alive.
    """
    given = Flattened(x, nested=containers)
    wanted = Flattened([] if out is None else out, nested=containers)
    if containers and out is not None and wanted.structure != given.structure:
        raise ValueError("out must have the same keys and nesting as the input")

    copies = {
        index: values.copy_of(leaf, op if reduces else None)
        for index, leaf in enumerate(given.leaves)
        if containers and (values.is_number(leaf) or (out is None and is_jax(leaf)))
    }
    originals = [*given.leaves, *wanted.leaves]
    viewed = [item for index, item in enumerate(originals) if index not in copies]
    caller, views = _view_all(viewed)
    in_order = iter(views)
    arrays = [copies[i].array if i in copies else next(in_order) for i in range(len(originals))]
    for array in arrays:
        _check_dtype(array.dtype)
    # Each Python integer has a floating-point estimate that shows an overflow (see `values.Copy`).
    # These count as further inputs, and are reduced in place even in a call with `out`.
    estimated = [index for index, copy in copies.items() if copy.estimate is not None]
    estimates = [copies[index].estimate for index in estimated]
    count = len(given.leaves) + len(estimates)
    arrays[len(given.leaves) : len(given.leaves)] = estimates
    if out is not None:
        arrays += estimates
    # Their places are a part of the structure, so that no member's own float64 array matches one.
    structure = given.structure ^ (digest(estimated) if estimated else 0)

    device = None
    if caller:
        from gangline.cuda._intake import footprints
        from gangline.cuda._pipeline import GpuCall

        device = GpuCall(caller, arrays, membership)
        arrays = footprints(arrays, viewed)

    def result() -> Any:
        if out is not None:
            for index in estimated if device is None else ():
                copies[index].check_overflow(arrays[count + index].item())
            return out
        return given.rebuild({index: copy.value() for index, copy in copies.items()})

    tensors = bool(originals) and is_tensor(originals[0])
    return Converted(arrays[:count], arrays[count:], structure, tensors, device, result)


def allocate(shape: Any, dtype: Any, shared: bool) -> np.ndarray[Any, Any]:
    """Makes the array of `Group.empty`. `shared` says whether any peer could map it."""
    # This checks the arguments and refuses an impossible size. Unused, it takes no memory.
    ordinary: np.ndarray[Any, Any] = np.empty(shape, dtype)
    _check_dtype(ordinary.dtype)
    if not shared or ordinary.nbytes <= _MOST_UNSHARED:
        return ordinary
    memory = _native.shared_bytes(ordinary.nbytes)
    return ordinary if memory is None else np.ndarray(ordinary.shape, ordinary.dtype, memory)


def _view_all(objects: Sequence[Any]) -> tuple[Any, list[Array]]:
    """Returns a `Caller` if the arrays are on a GPU, and a numpy or cupy view of each."""
    on_gpu = [_is_on_gpu(item) for item in objects]
    if not any(on_gpu):
        return None, [_host_view(item) for item in objects]
    if not all(on_gpu):
        raise ValueError("the arrays of one call must be all in host memory or all on one GPU")
    from gangline.cuda._intake import view_on_gpu

    return view_on_gpu(objects)


def _check_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.name not in _native.DTYPES:
        raise TypeError(
            f"arrays of dtype {dtype} are not supported; use one of {', '.join(_native.DTYPES)}"
        )


def _is_on_gpu(item: Any) -> bool:
    if isinstance(item, np.ndarray):
        return False
    if is_cupy(item):
        return True
    if is_tensor(item):
        return bool(item.is_cuda)
    if is_jax(item):
        return any(device.platform == "gpu" for device in item.devices())
    if hasattr(item, "__dlpack_device__"):
        return item.__dlpack_device__()[0] in _DLPACK_CUDA
    return hasattr(item, "__cuda_array_interface__")


def _host_view(item: Any) -> np.ndarray[Any, Any]:
    if isinstance(item, np.ma.MaskedArray):
        raise TypeError("a masked array's mask would be ignored; pass its .filled() or .data")
    if isinstance(item, np.ndarray) or is_jax(item):
        return np.asarray(item)
    try:
        if is_tensor(item):
            tensor, dtype = bits_of_tensor(item)
            array: np.ndarray[Any, Any] = tensor.numpy()
            return array if dtype is None else array.view(dtype)
        if hasattr(item, "__dlpack__"):
            return np.from_dlpack(item)
    except (RuntimeError, BufferError) as error:
        raise TypeError(f"cannot use this {type(item).__name__} as an array: {error}") from error
    try:
        return np.asarray(memoryview(item))
    except TypeError:
        raise TypeError(
            f"expected an array, not {type(item).__name__}; only all_reduce, reduce and broadcast "
            "also take numbers, and dicts, lists and tuples of numbers and arrays"
        ) from None
