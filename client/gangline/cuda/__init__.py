"""Arrays on a GPU. Every collective takes them as it takes numpy's; nothing here need be called."""

from types import ModuleType

from gangline._control.errors import GanglineError

__all__ = ["require"]


def require() -> ModuleType:
    """Returns cupy if it has a GPU, or raises `GanglineError` saying what is missing."""
    try:
        import cupy
    except ImportError as error:
        raise GanglineError(
            f"GPU arrays need cupy ({error}); install gangline with its cuda12 or cuda13 extra"
        ) from None
    try:
        cupy.cuda.runtime.getDeviceCount()
    except RuntimeError as error:
        raise GanglineError(
            f"cupy finds no GPU ({error}); check the NVIDIA driver and CUDA_VISIBLE_DEVICES"
        ) from None
    module: ModuleType = cupy
    return module
