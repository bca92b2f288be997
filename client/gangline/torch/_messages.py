"""Point-to-point messages with tags, over a group's, which have none and arrive in order.

A message is a header and then its tensor's bytes. These go straight into the tensor of the oldest
`recv` with the same tag. If there is none, and another `recv` must get past, they are set aside.
"""

import threading
import zlib
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

import numpy as np
import torch

from gangline import Group
from gangline.torch._work import Job, Line, Tensor, like_caller, settle


def send(group: Group, tensor: Tensor, dst: int, tag: int) -> None:
    data = _bytes_of(tensor.contiguous())
    group.send(np.array([tag, _dtype_code(tensor), len(data)], np.int64), dst)
    group.send(data, dst)


@dataclass(eq=False)
class _Message:
    tag: int
    dtype: int
    size: int
    data: Tensor = None  # None while the bytes have yet to be read


@dataclass(eq=False)
class _Request:
    tag: int
    tensor: Tensor
    run: Callable[[Job], None]
    done: Future[None]


class Inbox:
    """What one rank sends to this one."""

    def __init__(self, group: Group, src: int) -> None:
        self.line = Line()
        self._group = group
        self._src = src
        self._lock = threading.Lock()
        self._requests: list[_Request] = []
        self._early: list[_Message] = []

    def recv(self, tensor: Tensor, tag: int) -> Future[None]:
        request = _Request(tag, tensor, like_caller([tensor]), Future())
        with self._lock:
            message = _take(self._early, tag)
            if message is None:
                self._requests.append(request)
        if message:
            self._deliver(message, request)
        else:
            self.line.run(partial(self._read_until, request), background=True)
        return request.done

    def _read_until(self, request: _Request) -> None:
        try:
            while not request.done.done():
                self._read_one()
        except BaseException as error:
            with self._lock:
                self._requests.remove(request)
            request.done.set_exception(error)

    def _read_one(self) -> None:
        message = _Message(*self._group.recv(np.empty(3, np.int64), self._src).tolist())
        with self._lock:
            request = _take(self._requests, message.tag)
        if request is None:
            self._set_aside(message)
            with self._lock:
                request = _take(self._requests, message.tag)  # it may have come meanwhile
                if request is None:
                    self._early.append(message)
                    return
        self._deliver(message, request)

    def _set_aside(self, message: _Message) -> None:
        room = torch.empty(message.size, dtype=torch.uint8, device="cpu")
        message.data = self._group.recv(room, self._src)

    def _deliver(self, message: _Message, request: _Request) -> None:
        settle(request.done, lambda: request.run(partial(self._fill, request.tensor, message)))

    def _fill(self, tensor: Tensor, message: _Message) -> None:
        fits = (message.dtype, message.size) == (_dtype_code(tensor), tensor.nbytes)
        if message.data is None:
            if fits and tensor.is_contiguous():
                self._group.recv(_bytes_of(tensor), self._src)
                return
            self._set_aside(message)
        if not fits:
            kind = "that" if message.dtype == _dtype_code(tensor) else "another"
            raise ValueError(
                f"recv has room for {tensor.nbytes} bytes of {tensor.dtype}, "
                f"but rank {self._src} sent {message.size} bytes of {kind} dtype"
            )
        tensor.copy_(message.data.view(tensor.dtype).view(tensor.shape))


_Tagged = TypeVar("_Tagged", _Message, _Request)


def _take(items: list[_Tagged], tag: int) -> _Tagged | None:
    found = next((item for item in items if item.tag == tag), None)
    if found:
        items.remove(found)
    return found


def _bytes_of(contiguous: Tensor) -> Tensor:
    return contiguous.detach().as_strided([contiguous.numel()], [1]).view(torch.uint8)


def _dtype_code(tensor: Tensor) -> int:
    return zlib.crc32(str(tensor.dtype).encode())
