"""PyTorch's handle on a call, and the threads that run asynchronous calls."""

import queue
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
Job = Callable[[], object]


class Aborted(gangline.GroupAborted, dist.DistBackendError):  # type: ignore[misc]
    """PyTorch programs catch RuntimeError, and Gangline's catch GroupAborted."""


class Mismatch(Aborted, gangline.CallMismatch):
    pass


class Timeout(Aborted, gangline.CallTimeout):
    pass


class Work(dist.Work):  # type: ignore[misc]
    def __init__(self, call: futures.Future[Any], tensors: list[Tensor], source: int = -1) -> None:
        super().__init__()
        self._call = call
        self._tensors = tensors
        self._source = source

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds = timeout.total_seconds() if timeout else 0  # which means no limit
        if seconds > 0 and futures.wait([self._call], seconds).not_done:
            raise dist.DistBackendError(f"wait() timed out after {seconds:g} s; the call goes on")
        self._call.exception()
        if error := self.exception():
            raise error
        return True

    def is_completed(self) -> bool:
        return self._call.done()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        error = self._call.exception() if self._call.done() else None
        if not isinstance(error, gangline.GroupAborted):
            return error
        kind = {"mismatch": Mismatch, "timeout": Timeout}.get(error.reason, Aborted)
        facts = {name: getattr(error, name) for name in ("generation", "rank", "reason", "detail")}
        return kind(error.args[0], **facts)

    def result(self) -> list[Tensor]:
        self.wait()
        return self._tensors

    def _source_rank(self) -> int:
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


def like_caller(tensors: list[Tensor]) -> Callable[[Job], None]:
    """Returns what runs a job, on any thread, with this thread's CUDA stream and inference mode."""
    device = next((tensor.device for tensor in tensors if tensor.is_cuda), None)
    stream = None if device is None else torch.cuda.current_stream(device)
    inference = torch.is_inference_mode_enabled()

    def run(job: Job) -> None:
        with torch.inference_mode(inference), torch.no_grad():
            if stream is None:
                job()
                return
            with torch.cuda.device(device), torch.cuda.stream(stream):
                job()
                stream.synchronize()  # whoever waits for the call may use another stream

    return run


def settle(future: futures.Future[None], job: Job) -> None:
    try:
        job()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)


class Line:
    """Runs jobs one after another, on a thread that it starts when one has to wait."""

    def __init__(self) -> None:
        self.lock = threading.RLock()  # whoever holds it keeps an idle line idle
        self._last: futures.Future[None] = futures.Future()
        self._last.set_result(None)
        self._jobs: queue.SimpleQueue[Job | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    @property
    def idle(self) -> bool:
        return self._last.done()

    def run(self, job: Job, *, background: bool) -> futures.Future[None]:
        future: futures.Future[None] = futures.Future()

        def in_turn() -> None:
            previous.exception()
            settle(future, job)

        with self.lock:
            previous, self._last = self._last, future
            if background or not previous.done():
                if self._thread is None:
                    self._thread = threading.Thread(None, self._work, "gangline-torch", daemon=True)
                    self._thread.start()
                self._jobs.put(in_turn)
                return future
        settle(future, job)
        return future

    def drain(self) -> None:
        self._last.exception()

    def stop(self) -> None:
        with self.lock:
            thread, self._thread = self._thread, None
            if thread:
                self._jobs.put(None)
        if thread:
            thread.join()

    def _work(self) -> None:
        while job := self._jobs.get():
            job()
            del job  # it holds the caller's tensors
