"""The file through which a launcher asks its tasks to leave the job at their next commit.

`gangline/elastic/_drain.py` is the other end. The file is in memory and is named through /proc, so
it needs no writable folder, and is gone with the launcher however that ends.
"""

import os
from typing import Self

from gangline_coord.protocol.memory_file import memory_file

NOTICE_VARIABLE = "GANGLINE_NOTICE"


class Notice:
    path: str

    def __enter__(self) -> Self:
        self._file = memory_file("gangline-notice")
        self.path = f"/proc/{os.getpid()}/fd/{self._file}"
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._file)

    def give(self) -> None:
        os.ftruncate(self._file, 1)
