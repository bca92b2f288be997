"""Compiles native/reduce/merge.cu for one dtype and operator.

This goes to NVRTC directly, because cupy's own classes make every kernel flush subnormal numbers to
zero, and the result would then differ from the host's.
"""

from typing import Any, NamedTuple

from gangline._native import MERGE_SOURCE
from gangline.cuda._gpu import cupy

_OPTIONS = ("--std=c++20", "--device-as-default-execution-space", "--fmad=false")


class Kernels(NamedTuple):
    merge: Any
    peek: Any


def load(device: int, dtype: str, op: int) -> Kernels:
    """`device` must be current. This may wait for every kernel that is running on it."""
    module = cupy.cuda.Module()
    module.load(compiled(cupy.cuda.Device(device).compute_capability, dtype, op))
    return Kernels(module.get_function("merge"), module.get_function("peek"))


def compiled(capability: str, dtype: str, op: int) -> bytes:
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(MERGE_SOURCE, "merge.cu", (), ())
    options = (*_OPTIONS, f"-arch=sm_{capability}", f"-DDTYPE={dtype}_format", f"-DOP={op}")
    try:
        nvrtc.compileProgram(program, options)
        return bytes(nvrtc.getCUBIN(program))
    except RuntimeError as error:
        raise RuntimeError(f"{error}: {nvrtc.getProgramLog(program)}") from None
    finally:
        nvrtc.destroyProgram(program)
