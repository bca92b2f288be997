"""Arrays on a GPU. Every collective takes them as it takes numpy's; nothing here need be called.

_intake     views each library's arrays as cupy's
_pipeline   does a call's work on the GPU, as the engine asks for it
_windows    the buffers that the members of one host share with CUDA IPC
_kernels    compiles the kernel that merges those
_pool       the pinned buffers and streams that calls reuse
_gpu        a call's streams, copies and allocations
_driver     the few functions of CUDA that cupy does not offer in a usable form
"""

from types import ModuleType

from gangline._control.errors import GanglineError

__all__ = ["require"]

_ADVICE = "install gangline with its cuda12 or cuda13 extra"


def require() -> ModuleType:
    """Returns cupy if it can compute on a GPU, or raises `GanglineError` saying what is missing."""
    cupy = _cupy_with_a_gpu()
    try:
        cupy.cuda.nvrtc.getVersion()
    except (RuntimeError, OSError) as error:
        reason = str(error).partition("\n")[0]
        raise GanglineError(
            f"cupy finds no CUDA toolkit to compile its kernels ({reason}); {_ADVICE}"
        ) from None
    return cupy


def _cupy_with_a_gpu() -> ModuleType:
    """This is all that a call on contiguous arrays needs."""
    try:
        import cupy
    except ImportError as error:
        raise GanglineError(f"GPU arrays need cupy ({error}); {_ADVICE}") from None
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise GanglineError(
            f"cupy finds no GPU ({error}); check the NVIDIA driver and CUDA_VISIBLE_DEVICES"
        ) from None
    module: ModuleType = cupy
    return module
