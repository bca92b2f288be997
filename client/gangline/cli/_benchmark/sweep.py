"""One member's part in a run of `gangline bench`."""

import contextlib
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from msgspec import Struct

from gangline import Group, _native
from gangline._libraries import dtype_named

from . import gloo
from .devices import Array, Cpu, Cuda, Device
from .timing import Library, measure
from .work import COLLECTIVES, Load, Work, reduction

GANGLINE = "Gangline"
THROUGH_HOST = "through the host"
BY_HAND = "by hand"
GLOO = "Gloo"


class Plan(Struct, frozen=True):
    """What the command line asked to measure."""

    collectives: list[str]
    sizes: list[int]
    dtype: str
    op: str
    compress: str | None
    device: str
    seconds: float  # for each row

    def numpy_dtype(self) -> np.dtype[Any]:
        return dtype_named(self.dtype)

    def steps(self) -> list[tuple[str, int]]:
        """Returns a (collective, number of elements) pair for each row to measure."""
        itemsize = self.numpy_dtype().itemsize
        counts = sorted({-(-size // itemsize) for size in self.sizes})
        return [
            (collective, count)
            for collective in self.collectives
            for count in ([0] if collective == "barrier" else counts)
        ]


class Row(Struct, frozen=True):
    collective: str
    method: str
    bytes: int
    count: int
    microseconds: float  # the slowest member's median
    algorithm_gb_per_s: float
    bus_gb_per_s: float
    calls: int
    wrong: int


class Outcome(Struct):
    members: int
    hosts: int
    rows: list[Row] = []
    notes: list[str] = []
    refusal: str | None = None  # why the group would not make these calls


@dataclass(frozen=True)
class _Method:
    """One way to make a collective: Gangline's own, or a baseline to compare it with."""

    name: str
    library: Library
    prepare: Callable[[Load], Work]
    setting: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext


def sweep(group: Group, plan: Plan, advance: Callable[[], object]) -> Outcome:
    """Measures every step. Rank 0 calls `advance` after each."""
    outcome = Outcome(group.size, len({task.host for task in group.task_infos()}))
    outcome.refusal = _refusal(group, plan)
    if outcome.refusal:
        return outcome
    device = _device(group, plan)
    with contextlib.ExitStack() as stack:
        baselines = []
        if plan.device == "cuda" and "all_reduce" in plan.collectives:
            baselines = list(_baselines(group, plan, stack, outcome.notes))
        for collective, count in plan.steps():
            load = Load(count, plan.numpy_dtype(), plan.op, plan.compress, device)
            own = _Method(
                GANGLINE, Library.of(group), partial(COLLECTIVES[collective].prepare, group)
            )
            for method in [own, *baselines] if collective == "all_reduce" else [own]:
                outcome.rows.append(_row(group, collective, method, load, plan.seconds))
            if group.rank == 0:
                advance()
    return outcome


def _refusal(group: Group, plan: Plan) -> str | None:
    """Says why the plan cannot run, or returns None.

    A trial call lets the group judge the dtype and the operator. Every member gets the same answer.
    """
    if "send_recv" in plan.collectives and group.size < 2:
        return "send_recv needs at least 2 members"
    if {"all_reduce", "reduce_scatter"} & set(plan.collectives):
        options: dict[str, Any] = {"op": plan.op, "compress": plan.compress}
        try:
            group.all_reduce(np.zeros(1, plan.numpy_dtype()), **options)
        except (TypeError, ValueError) as error:
            return str(error)
    return None


def _device(group: Group, plan: Plan) -> Device:
    if plan.device == "cpu":
        return Cpu()
    from gangline import cuda

    return Cuda(cuda.require(), group.local_rank)


def _baselines(
    group: Group, plan: Plan, stack: contextlib.ExitStack, notes: list[str]
) -> Iterator[_Method]:
    def by_hand(load: Load) -> Work:
        options: dict[str, Any] = {"op": load.op, "compress": load.compress}

        def call(x: Array) -> None:
            x.set(group.all_reduce(x.get(), **options))

        return reduction(lambda x: partial(call, x), group.rank, group.size, load)

    prepare = partial(COLLECTIVES["all_reduce"].prepare, group)
    with _without_cuda_ipc() as differs:
        pass
    if differs:
        yield _Method(THROUGH_HOST, Library.of(group), prepare, _without_cuda_ipc)
    yield _Method(BY_HAND, Library.of(group), by_hand)
    if plan.op != "sum" or plan.dtype not in gloo.DTYPES:
        notes.append(f"Gloo is measured only for sums of {', '.join(sorted(gloo.DTYPES))}.")
    elif obstacle := next(filter(None, group.exchange(gloo.unavailable_on_cuda())), None):
        notes.append(f"Gloo is left out: {obstacle}.")
    else:
        peer = stack.enter_context(gloo.beside(group))
        yield _Method(GLOO, peer, partial(reduction, peer.bind_sum, peer.rank, peer.size))


@contextlib.contextmanager
def _without_cuda_ipc() -> Iterator[bool]:
    """Yields whether it was on."""
    usual = _native.use_windows_from(sys.maxsize)
    try:
        yield usual != sys.maxsize
    finally:
        _native.use_windows_from(usual)


def _row(group: Group, name: str, method: _Method, load: Load, budget: float) -> Row:
    collective = COLLECTIVES[name]
    with method.setting():
        timing = measure(method.library, method.prepare(load), budget)
    seconds = max(group.exchange(timing.seconds)) / collective.transfers
    size = load.count * load.dtype.itemsize
    bandwidth = size / seconds / 1e9
    return Row(
        collective=name,
        method=method.name,
        bytes=size,
        count=load.count,
        microseconds=seconds * 1e6,
        algorithm_gb_per_s=bandwidth,
        bus_gb_per_s=bandwidth * collective.bus_factor(group.size),
        calls=timing.calls,
        wrong=timing.wrong,
    )
