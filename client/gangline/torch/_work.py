"""PyTorch's handle on a call."""

import sys
import threading
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist

import gangline

Tensor = Any


class Aborted(gangline.GroupAborted, dist.DistBackendError):  # type: ignore[misc]
    """PyTorch programs catch RuntimeError, and Gangline's catch GroupAborted."""


class Mismatch(Aborted, gangline.CallMismatch):
    pass


class Timeout(Aborted, gangline.CallTimeout):
    pass


_SUCCEEDED: futures.Future[Any] = futures.Future()
_SUCCEEDED.set_result(None)


class Work(dist.Work):  # type: ignore[misc]
    def __init__(
        self,
        call: futures.Future[Any] | None,
        tensors: list[Tensor],
        source: int | None = -1,
        finish: Callable[[], None] | None = None,
    ) -> None:
        """`call` is None if it has already succeeded, and `source` is None if `call` returns it.

        `finish` completes the result, on the first thread that learns that the call has succeeded.
        """
        super().__init__()
        self._call = call or _SUCCEEDED
        self._tensors = tensors
        self._source = source
        self._finish = finish

    @classmethod
    def failed(cls, error: BaseException, tensors: list[Tensor]) -> "Work":
        call: futures.Future[Any] = futures.Future()
        call.set_exception(error)
        return cls(call, tensors)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self._call is _SUCCEEDED:
            return True
        seconds = timeout.total_seconds() if timeout else 0  # which means no limit
        if seconds > 0 and futures.wait([self._call], seconds).not_done:
            raise dist.DistBackendError(f"wait() timed out after {seconds:g} s; the call goes on")
        self._call.exception()
        if error := self.exception():
            raise error
        return True

    def is_completed(self) -> bool:
        done = self._call.done()
        self.exception()  # which finishes the result
        return done

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        if not self._call.done():
            return None
        error = self._call.exception()
        if error is None and (finish := self._finish):
            finish()
            self._finish = None
        if not isinstance(error, gangline.GroupAborted):
            return error
        kind = {"mismatch": Mismatch, "timeout": Timeout}.get(error.reason, Aborted)
        facts = {name: getattr(error, name) for name in ("generation", "rank", "reason", "detail")}
        return kind(error.args[0], **facts)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def _source_rank(self) -> int:
        if self._source is None:
            self.wait()
            return int(self._call.result())
        return self._source

    source_rank = _source_rank

    def get_future(self) -> Any:
        # A DDP hook's callbacks may make calls, as PowerSGD's do. On another thread they would race
        # with the next bucket's, and come in another order on each rank.
        if _is_hook(sys._getframe().f_back):
            self._call.exception()
        # Only an error out of a `then` callback is one to C++; `set_exception` would crash DDP.
        gate = torch.futures.Future(devices=list({t.device for t in self._tensors if t.is_cuda}))
        future = gate.then(lambda _: self.result())
        if self._call.done():
            gate.set_result(None)
        else:
            # On a thread of their own, since the future's callbacks may wait for later calls.
            callbacks = threading.Thread(target=gate.set_result, args=[None], daemon=False)
            self._call.add_done_callback(lambda _: callbacks.start())
        return future


def _is_hook(caller: FrameType | None) -> bool:
    """Whether Python code is calling from inside a backward pass, and not DDP's own C++."""
    in_backward = torch._C._current_graph_task_id() != -1
    return bool(in_backward and caller and caller.f_globals is not vars(torch.autograd.graph))


def copy_back(tensor: Tensor, values: Tensor) -> None:
    """Writes a result into the caller's tensor, as the engine would have: unseen by autograd, and
    complete on return, since whoever waits for the call may use another CUDA stream."""
    with torch.inference_mode(tensor.is_inference()), torch.no_grad():
        tensor.copy_(values)
    if tensor.is_cuda:
        torch.cuda.current_stream(tensor.device).synchronize()
