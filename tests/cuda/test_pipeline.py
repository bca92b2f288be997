"""What only the double can show: the order of copies, a second GPU, and failures of the GPU."""

import sys

import numpy as np
import pytest

import gangline
from tests.support import fake_cuda
from tests.support.gpus import FakeGpu

MIB = 1 << 20


def test_copies_overlap_the_collective_through_bounded_pinned_memory(gang):
    def member(group):
        gpu = FakeGpu()
        x = gpu.put(np.ones(96 * MIB, np.uint8))
        assert (gpu.get(group.all_reduce(x)) == 4).all()
        order = gpu.cuda.log.copy()
        group.reduce_scatter(x)
        group.all_to_all([x[: 20 * MIB]] * 4)
        return order, gpu.cuda.pinned_bytes

    for order, pinned in gang(4, member, transport="tcp"):
        assert order[:2] == ["download"] * 2
        assert "upload" in order[:5] and "download" in order[-5:]
        assert pinned < 64 * MIB


def test_no_thread_makes_a_context_on_another_gpu_or_keeps_the_arrays_one(gang):
    def member(group):
        gpu = FakeGpu()
        x = gpu.put(np.ones(2 * MIB, np.int32))
        for part in (x, x[:100:2]):
            group.all_reduce(part)
            group.all_reduce_async(part).result()
            group.all_gather_async(part).result()
        return gpu.cuda.contexts, fake_cuda.Device().id, int(gpu.get(x)[0])

    assert gang(2, member) == [({1}, 0, 16)] * 2


def test_a_foreign_array_on_a_gpu_that_is_not_current_gets_its_result(gang):
    def member(group):
        gpu = FakeGpu()
        x = gpu.put(np.arange(5))
        group.all_reduce(fake_cuda.Foreign(x))
        with pytest.raises(ValueError, match="read-only"):
            group.all_reduce([1.5, fake_cuda.Foreign(x, read_only=True)])
        return gpu.get(x).tolist()

    assert gang(2, member) == [[0, 2, 4, 6, 8]] * 2


def test_a_call_on_tensors_takes_all_its_memory_from_pytorch(gang):
    def member(group):
        gpu = FakeGpu()
        fake_cuda.install_torch()
        gpu.cuda.pool_is_full = True
        x = fake_cuda.CudaTensor(gpu.put(np.arange(6, dtype=np.int32) + group.rank)[::2])
        result = group.all_gather(x)
        assert type(result) is fake_cuda.CudaTensor
        return gpu.get(result).tolist()

    assert gang(2, member) == [[0, 2, 4, 1, 3, 5]] * 2


def test_a_stuck_kernel_holds_up_neither_rejoin_nor_close(gang):
    def member(group):
        gpu = FakeGpu()
        gangline._native.use_windows_from(MIB)
        for length in (10, 2 * MIB):
            group.all_reduce(gpu.put(np.ones(length, np.uint8)))
        assert gpu.cuda.pinned_bytes and gpu.cuda.mapped
        group.barrier()
        gpu.cuda.unstuck.clear()
        group.abort()
        group = group.rejoin()
        total = gpu.get(group.all_reduce(gpu.put(np.ones(1))))
        group.close()
        return total.tolist()

    assert gang(2, member) == [[2]] * 2


def test_a_cuda_error_is_the_cause_and_leaves_no_copy_in_flight(gang):
    def member(group):
        gpu = FakeGpu()
        working = fake_cuda.runtime.memcpyAsync

        def copy(*args):
            if group.rank == 1 and len(gpu.cuda.log) > 6:
                raise RuntimeError("cudaErrorIllegalAddress")
            working(*args)

        fake_cuda.runtime.memcpyAsync = copy
        with pytest.raises((RuntimeError, gangline.GroupAborted)) as caught:
            group.all_reduce(gpu.put(np.ones(80 * MIB, np.uint8)))
        assert "upload" in gpu.cuda.log
        assert not any(stream.queue for stream in fake_cuda.Stream.all.values())
        return caught.value

    seen, own = gang.outcomes(2, member, transport="tcp")
    assert isinstance(own, RuntimeError)
    assert (seen.reason, seen.rank) == ("raised", 1)
    assert "cudaErrorIllegalAddress" in str(seen)


def test_a_cuda_error_from_before_the_call_is_the_cause_too(gang):
    def broken(stream):
        raise RuntimeError("cudaErrorLaunchFailure")

    def member(group):
        gpu = FakeGpu()
        if group.rank == 1:
            fake_cuda.runtime.streamQuery = broken
        with pytest.raises((RuntimeError, gangline.GroupAborted)) as caught:
            group.all_reduce(gpu.put(np.ones(3)))
        return str(caught.value)

    assert "raised RuntimeError: cudaErrorLaunchFailure" in gang(2, member)[0]


@pytest.mark.parametrize("stream", ["the caller's", "another, while windows are set up"])
def test_a_gpu_that_never_finishes_is_named_in_the_timeout(gang, stream):
    def member(group):
        gpu = FakeGpu()
        gangline._native.use_windows_from(MIB)
        x = gpu.put(np.ones(2 * MIB, np.uint8))
        group.all_reduce(x)
        group.abort()
        group = group.rejoin()  # which has to map the windows again
        group.barrier()
        if group.rank == 1:
            gpu.cuda.unstuck.clear()
            if stream == "the caller's":
                gpu.fill_late(x, 1)
        group.all_reduce(x, timeout=30 if group.rank else 0.5)

    for error in gang.outcomes(2, member):
        assert isinstance(error, gangline.CallTimeout)
        assert error.rank == 1


def test_asking_for_a_gpu_says_what_is_missing(monkeypatch):
    def no_compiler():
        raise RuntimeError("Failure finding libnvrtc.so.13\nand a list of folders")

    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(gangline.GanglineError, match=r"need cupy.*cuda12 or cuda13 extra"):
        gangline.cuda.require()
    monkeypatch.setitem(sys.modules, "cupy", fake_cuda.cupy)
    monkeypatch.setattr(fake_cuda.nvrtc, "getVersion", no_compiler)
    with pytest.raises(gangline.GanglineError, match=r"no CUDA toolkit.*libnvrtc.*cuda13 extra"):
        gangline.cuda.require()
