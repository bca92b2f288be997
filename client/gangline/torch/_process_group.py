"""The backend's process group, which is what PyTorch has in place of an MPI communicator.

PyTorch fixes the names and the parameters of its methods. Most take lists that hold one tensor,
from the days when a process could give one for each of its GPUs.
"""

import atexit
import sys
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack
from datetime import timedelta
from functools import partial
from typing import Any, Self

import torch
import torch.distributed as dist

from gangline.torch import _collectives, _rendezvous
from gangline.torch._collectives import Caller, flat
from gangline.torch._queue import ByThread, Queue
from gangline.torch._work import Batch, Tensor, Work, copy_back

NAME = "gangline"
# PyTorch puts a ShardedTensor's traffic on a GPU if the backend lists one, even with none here.
# Unlike `is_available`, `device_count` does not start CUDA, so the program can still fork.
DEVICES = ["cpu", "cuda"] if torch.cuda.device_count() else ["cpu"]

_open: set["ProcessGroupGangline"] = set()


# Closes the process groups that the program never destroyed. Exit handlers run last to first, so
# each group's own handler has already told the other ranks of any uncaught exception.
@atexit.register
def _close_all() -> None:
    for process_group in list(_open):
        process_group._close()


class ProcessGroupGangline(dist.ProcessGroup):  # type: ignore[misc]
    """Each call goes straight to a Gangline group, whose own queue keeps the calls in order."""

    supports_splitting = supports_coalescing = False

    def __init__(self, options: Any, backend_options: object = None) -> None:
        _refuse_other_backends(sys._getframe(1).f_locals.get("backend_config"))
        super().__init__(options.group_rank, options.group_size)
        self._name, self._description = options.group_id, "undefined"
        default = dist.group.WORLD
        parent = default._place if isinstance(default, ProcessGroupGangline) else None
        with ExitStack() as stack:
            self._group, place = _rendezvous.join(options, parent, stack)
            duplicate = self._group.subgroup(range(self._group.size))
            stack.callback(duplicate.close)
            self._cleanup = stack.pop_all()
        self._place: _rendezvous.Place = place
        self._store = options.store
        self._queues = (Queue(self._group), Queue(duplicate))
        self._thread = ByThread(*self._queues)
        self._sends: set[Future[None]] = set()  # the unfinished ones, which `shutdown` waits for
        if _rendezvous.block_group and options.timeout != dist.default_pg_timeout:
            self.set_timeout(options.timeout)  # the program chose it, over the `call_timeout`
        _open.add(self)

    # Collectives.

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Work:
        tensors = [_only(tensors)]
        return self._thread.call(opts, tensors, _collectives.all_reduce, tensors, _op_of(opts))

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._thread.call(opts, tensors, _collectives.all_reduce, tensors, _op_of(opts))

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        arguments = (_only(tensors), opts.reduceOp, opts.rootRank)
        return self._thread.call(opts, tensors, _collectives.reduce, *arguments)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:
        tensor, root = _only(tensors), getattr(opts, "rootRank", opts or 0)
        return self._thread.call(opts, [tensor], _collectives.broadcast, tensor, root)

    def allgather(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        parts = _only(outputs)
        return self._thread.call(opts, parts, _collectives.all_gather, parts, _only(tensors))

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        by_input = list(zip(*outputs, strict=True))
        results = [tensor for of_rank in outputs for tensor in of_rank]
        return self._thread.call(opts, results, _each, _collectives.all_gather, by_input, tensors)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        return self._thread.call(
            opts, outputs, _each, _collectives.all_gather_single, outputs, tensors
        )

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        arguments = (_only(outputs), _only(inputs), _op_of(opts))
        return self._thread.call(opts, outputs, _collectives.reduce_scatter, *arguments)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        one = partial(_collectives.reduce_scatter_single, op=_op_of(opts))
        return self._thread.call(opts, outputs, _each, one, outputs, tensors)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._thread.call(opts, outputs, _collectives.all_to_all, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        arguments = (output, tensor, output_rows, input_rows)
        return self._thread.call(opts, [output], _collectives.all_to_all_single, *arguments)

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        parts = outputs[0] if outputs else []
        arguments = (parts, _only(tensors), opts.rootRank)
        return self._thread.call(opts, parts or tensors, _collectives.gather, *arguments)

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any) -> Work:
        arguments = (output, tensor, opts.rootRank)
        return self._thread.call(opts, [output], _collectives.gather_single, *arguments)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        arguments = (_only(outputs), inputs[0] if inputs else [], opts.rootRank)
        return self._thread.call(opts, outputs, _collectives.scatter, *arguments)

    def barrier(self, opts: Any = None) -> Work:
        seconds = opts.timeout.total_seconds() if opts else 0
        return self._thread.call(opts, [], _collectives.barrier, seconds if seconds > 0 else None)

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """A barrier that times out always names every late rank, whatever `wait_all_ranks` is."""
        seconds = None if timeout is None else max(timeout.total_seconds(), 0.001)
        self._thread.call(None, [], _collectives.barrier, seconds).wait()

    # Other names that PyTorch has for them, most of them from before 2.13.
    gather_into_tensor = gather_single
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    # `_coalescing_manager` calls these around its block, if it is given a device. Each call in the
    # block starts at once, as it would outside one.

    def _start_coalescing(self, device: object) -> None:
        self._thread.queue.batch = []

    def _end_coalescing(self, device: object) -> Work:
        queue = self._thread.queue
        works, queue.batch = queue.batch, None
        return Batch(works or [])

    # Point to point. PyTorch does not say whether its caller will wait, so these never block.

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Work:
        queue = self._thread.queue
        call = self._group.send_async(flat(_only(tensors)), dst, tag=tag, timeout=queue.timeout)
        self._sends.add(call)
        call.add_done_callback(self._sends.discard)
        return queue.note(Work(call, tensors))

    def recv(self, tensors: list[Tensor], src: int | None, tag: int = 0) -> Work:
        tensor = room = _only(tensors)
        finish = None
        if tensor.dim() > 1 and not tensor.is_contiguous():  # it has no one-dimensional view
            room = tensor.new_empty(tensor.shape)
            finish = partial(copy_back, tensor, room)
        queue = self._thread.queue
        call: Future[Any]
        if src is None:
            call = self._group.recv_any_async(flat(room), tag=tag, timeout=queue.timeout)
        else:
            call = self._group.recv_async(flat(room), src, tag=tag, timeout=queue.timeout)
        return queue.note(Work(call, tensors, src, finish))

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    # Ending the process group.

    def shutdown(self) -> None:
        for queue in self._queues:
            queue.finish()
        for call in self._sends.copy():
            call.exception()
        self._close()

    def abort(self) -> None:
        self._group.abort("its process group was aborted")
        self._close()

    def _close(self) -> None:
        _open.discard(self)
        self._cleanup.close()

    # PyTorch's own process group passes these on to a backend object for each device. This class is
    # its own backend, so it answers them itself.

    def set_timeout(self, timeout: timedelta) -> None:
        if (seconds := timeout.total_seconds()) <= 0:
            raise ValueError(f"a process group's timeout must be above 0, not {seconds:g} s")
        for queue in self._queues:
            queue.timeout = seconds

    @property
    def _device_types(self) -> list[Any]:
        return [*map(torch.device, DEVICES)]

    def get_backend(self, device: object) -> Self:
        return self

    _get_backend = get_backend

    def supports_tensor_alloc(self, device: object) -> bool:
        return False

    def get_group_store(self) -> Any:
        return self._store

    def getBackendName(self) -> str:
        return NAME

    def getGroupName(self) -> str:
        return str(self._name)

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description


def _refuse_other_backends(config: Any) -> None:
    """PyTorch gives a backend that is written in Python the whole process group, and drops the
    others without a word. Only a variable of the function that creates it shows that there are any.
    """
    others = set(config.get_device_backend_map().values()) - {NAME} if config else None
    if others:
        raise ValueError(
            f'the {NAME} backend cannot share a process group with another, as in "{config}". '
            f'Use "{NAME}" alone, which takes CPU and CUDA tensors, and make a second group with '
            f'new_group(backend="{min(others)}")'
        )


def _each(
    caller: Caller, collective: Callable[..., None], outputs: list[Any], tensors: list[Tensor]
) -> None:
    for output, tensor in list(zip(outputs, tensors, strict=True)):
        collective(caller, output, tensor)


def _only(items: Any) -> Any:
    if not isinstance(items, list):
        return items
    if len(items) != 1:
        raise ValueError(f"the gangline backend takes one tensor for each rank, not {len(items)}")
    return items[0]


def _op_of(opts: Any) -> Any:
    """`allreduce` takes options, a bare operator or nothing."""
    return dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
