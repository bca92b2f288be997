"""`os.memfd_create`, which a Python that was built for an old glibc lacks, as conda's does."""

import ctypes
import os

_CLOSE_ON_EXEC = 1  # MFD_CLOEXEC


def memory_file(name: str) -> int:
    """Returns the descriptor of a new file that exists only in memory."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file
