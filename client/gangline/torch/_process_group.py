"""The backend's process group, which is what PyTorch has in place of an MPI communicator.

PyTorch fixes the names and the parameters of its methods. Most take lists that hold one tensor,
from the days when a process could give one for each of its GPUs.
"""

import atexit
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, Self

import torch.distributed as dist

from gangline import GroupAborted
from gangline.torch import _collectives, _rendezvous
from gangline.torch._collectives import Caller, flat
from gangline.torch._work import Tensor, Work, copy_back

NAME = "gangline"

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
        super().__init__(options.group_rank, options.group_size)
        self._name, self._description = options.group_id, "undefined"
        default = dist.group.WORLD
        parent = default._place if isinstance(default, ProcessGroupGangline) else None
        with ExitStack() as stack:
            self._group, place = _rendezvous.join(options, parent, stack)
            self._cleanup = stack.pop_all()
        self._place: _rendezvous.Place = place
        self._latest: Future[Any] | None = None  # the latest asynchronous collective
        self._copying: Work | None = None  # that collective, if its outputs are still in copies
        self._sends: set[Future[None]] = set()  # the unfinished ones, which `shutdown` waits for
        _open.add(self)

    # Collectives.

    def allreduce(self, tensors: list[Tensor] | Tensor, opts: Any = None) -> Work:
        tensors = [_only(tensors)]
        return self._call(opts, tensors, _collectives.all_reduce, tensors, _op_of(opts))

    def allreduce_coalesced(self, tensors: list[Tensor], opts: Any = None) -> Work:
        return self._call(opts, tensors, _collectives.all_reduce, tensors, _op_of(opts))

    def reduce(self, tensors: list[Tensor], opts: Any) -> Work:
        arguments = (_only(tensors), opts.reduceOp, opts.rootRank)
        return self._call(opts, tensors, _collectives.reduce, *arguments)

    def broadcast(self, tensors: list[Tensor], opts: Any = None) -> Work:
        tensor, root = _only(tensors), getattr(opts, "rootRank", opts or 0)
        return self._call(opts, [tensor], _collectives.broadcast, tensor, root)

    def allgather(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        parts = _only(outputs)
        return self._call(opts, parts, _collectives.all_gather, parts, _only(tensors))

    def allgather_coalesced(
        self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        by_input = list(zip(*outputs, strict=True))
        results = [tensor for of_rank in outputs for tensor in of_rank]
        return self._call(opts, results, _each, _collectives.all_gather, by_input, tensors)

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        return self._call(opts, outputs, _each, _collectives.all_gather_single, outputs, tensors)

    def reduce_scatter(
        self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any = None
    ) -> Work:
        arguments = (_only(outputs), _only(inputs), _op_of(opts))
        return self._call(opts, outputs, _collectives.reduce_scatter, *arguments)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: list[Tensor], tensors: list[Tensor], opts: Any = None
    ) -> Work:
        one = partial(_collectives.reduce_scatter_single, op=_op_of(opts))
        return self._call(opts, outputs, _each, one, outputs, tensors)

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: Any = None) -> Work:
        return self._call(opts, outputs, _collectives.all_to_all, outputs, inputs)

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_rows: list[int],
        input_rows: list[int],
        opts: Any = None,
    ) -> Work:
        arguments = (output, tensor, output_rows, input_rows)
        return self._call(opts, [output], _collectives.all_to_all_single, *arguments)

    def gather(self, outputs: list[list[Tensor]], tensors: list[Tensor], opts: Any) -> Work:
        parts = outputs[0] if outputs else []
        arguments = (parts, _only(tensors), opts.rootRank)
        return self._call(opts, parts or tensors, _collectives.gather, *arguments)

    def scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: Any) -> Work:
        arguments = (_only(outputs), inputs[0] if inputs else [], opts.rootRank)
        return self._call(opts, outputs, _collectives.scatter, *arguments)

    def barrier(self, opts: Any = None) -> Work:
        seconds = opts.timeout.total_seconds() if opts else 0
        return self._call(opts, [], _collectives.barrier, seconds if seconds > 0 else None)

    # Their names before PyTorch 2.13.
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single

    def _call(
        self, opts: Any, results: list[Tensor], collective: Callable[..., None], *arguments: Any
    ) -> Work:
        """Runs a function of `_collectives`. `results` are the tensors that its Work returns."""
        self._finish_copying()
        caller = Caller(self._group, _is_async(opts), self._latest)
        try:
            collective(caller, *arguments)
        except GroupAborted as error:
            return Work.failed(error, results)
        except Exception:
            # The other ranks may have made this call with good arguments. Collectives are matched
            # by their sequence numbers, so use one up with a call that the group refuses. This
            # rank's next call then fails as a mismatch, and is not paired with the wrong one.
            with suppress(TypeError):
                self._group.broadcast(None)
            raise
        if not caller.background:
            if earlier := self._latest:
                # Every earlier collective has finished too, but another thread settles their
                # futures. Wait for it, so that their Work is complete when this call returns.
                earlier.exception()
                self._latest = None
            caller.copy_back()
            return Work(None, results)
        self._latest = caller.latest
        if not caller.copies:
            return Work(caller.latest, results)
        work = self._copying = Work(caller.latest, results, finish=caller.copy_back)
        return work

    def _finish_copying(self) -> None:
        """Puts the latest collective's outputs in place, since the next call may read them."""
        if work := self._copying:
            work.settle()
            self._copying = None

    # Point to point. PyTorch does not say whether its caller will wait, so these never block.

    def send(self, tensors: list[Tensor], dst: int, tag: int = 0) -> Work:
        call = self._group.send_async(flat(_only(tensors)), dst, tag=tag)
        self._sends.add(call)
        call.add_done_callback(self._sends.discard)
        return Work(call, tensors)

    def recv(self, tensors: list[Tensor], src: int | None, tag: int = 0) -> Work:
        tensor = room = _only(tensors)
        finish = None
        if tensor.dim() > 1 and not tensor.is_contiguous():  # it has no one-dimensional view
            room = tensor.new_empty(tensor.shape)
            finish = partial(copy_back, tensor, room)
        call: Future[Any]
        if src is None:
            call = self._group.recv_any_async(flat(room), tag=tag)
        else:
            call = self._group.recv_async(flat(room), src, tag=tag)
        return Work(call, tensors, src, finish)

    def recv_anysource(self, tensors: list[Tensor], tag: int = 0) -> Work:
        return self.recv(tensors, None, tag)

    # Ending the process group.

    def shutdown(self) -> None:
        self._finish_copying()
        for call in filter(None, [self._latest, *self._sends.copy()]):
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

    def _get_backend(self, device: object) -> Self:
        return self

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


def _is_async(opts: Any) -> bool:
    return bool(getattr(opts, "asyncOp", True))
