"""What only the double can show: the order of copies, pinned memory, and failures of the GPU."""

import sys

import numpy as np
import pytest

import gangline
from tests.support.gpus import LateGpu

MIB = 1 << 20


def test_copies_overlap_the_collective_through_bounded_pinned_memory(gang):
    def member(group):
        gpu = LateGpu()
        x = gpu.put(np.ones(96 * MIB, np.uint8))
        assert (gpu.get(group.all_reduce(x)) == 4).all()
        order = gpu.log.copy()
        group.reduce_scatter(x)
        group.all_to_all([x[: 20 * MIB]] * 4)
        return order, gpu.pinned_bytes

    for order, pinned in gang(4, member):
        assert order[:2] == ["download"] * 2
        assert "upload" in order[:5] and "download" in order[-5:]
        assert pinned < 64 * MIB


def test_a_cuda_error_is_the_cause_and_leaves_no_copy_in_flight(gang):
    def member(group):
        gpu = LateGpu()
        working = gpu.download

        def download(*args):
            if group.rank == 1 and len(gpu.log) > 6:
                raise RuntimeError("cudaErrorIllegalAddress")
            working(*args)

        gpu.download = download
        with pytest.raises((RuntimeError, gangline.GroupAborted)) as caught:
            group.all_reduce(gpu.put(np.ones(80 * MIB, np.uint8)))
        assert "upload" in gpu.log
        assert not gpu.work.queue and not gpu.up.queue
        return caught.value

    seen, own = gang.outcomes(2, member)
    assert isinstance(own, RuntimeError)
    assert (seen.reason, seen.rank) == ("raised", 1)
    assert "cudaErrorIllegalAddress" in str(seen)


def test_a_cuda_error_from_before_the_call_is_the_cause_too(gang):
    def broken():
        raise RuntimeError("cudaErrorLaunchFailure")

    def member(group):
        gpu = LateGpu()
        if group.rank == 1:
            gpu.caller_mark = broken
        with pytest.raises((RuntimeError, gangline.GroupAborted)) as caught:
            group.all_reduce(gpu.put(np.ones(3)))
        return str(caught.value)

    assert "raised RuntimeError: cudaErrorLaunchFailure" in gang(2, member)[0]


def test_a_gpu_that_never_finishes_is_named_in_the_timeout(gang):
    class Never:
        done = False

    def member(group):
        gpu = LateGpu()
        group.barrier()
        if group.rank == 1:
            gpu.caller_mark = Never
        group.all_reduce(gpu.put(np.ones(3)), timeout=30 if group.rank else 0.5)

    for error in gang.outcomes(2, member):
        assert isinstance(error, gangline.CallTimeout)
        assert error.rank == 1


def test_asking_for_a_gpu_says_what_is_missing(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(gangline.GanglineError, match="cuda12 or cuda13 extra"):
        gangline.cuda.require()
