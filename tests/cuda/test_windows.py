"""All-reduce through CUDA IPC: through the double, and on a GPU where there is one."""

import os
import signal

import numpy as np
import pytest

import gangline
from gangline import _native
from tests.support import fake_cuda
from tests.support.arrays import DTYPES, operators_for, sample
from tests.support.gpus import FakeGpu
from tests.support.marks import slow

MIB = 1 << 20


def with_windows(make_gpu):
    _native.use_windows_from(MIB)
    return make_gpu()


def count_merges():
    """Returns a list that grows whenever this member merges windows."""
    from gangline.cuda._windows import Windows

    merges, merge = [], Windows.merge
    Windows.merge = lambda *args: merges.append(merge(*args))
    return merges


def ramp(rank, length=MIB):
    return np.arange(length, dtype=np.int32) + rank


def assert_bits_of_the_host(group, twin, gpu, values, op="sum"):
    """The host's call is made in `twin`, since it may tell the members that there are no GPUs."""
    got = gpu.get(group.all_reduce(gpu.put(values), op))
    want = twin.all_reduce(values.copy(), op)
    numbers = want == want  # the two kinds of processor make different NaNs
    assert (numbers == (got == got)).all(), (values.dtype, op)
    assert got[numbers].tobytes() == want[numbers].tobytes(), (values.dtype, op)


@pytest.mark.parametrize(("members", "mib"), [(3, 3), *slow((5, 41))])
def test_an_array_gets_the_bits_of_the_host(gang, make_gpu, members, mib):
    def member(group):
        gpu, merges = with_windows(make_gpu), count_merges()
        length = mib * MIB // 4 + 7
        values = np.random.default_rng(group.rank).random(length, np.float32)
        assert_bits_of_the_host(group, group.subgroup(range(members)), gpu, values)
        return len(merges)

    assert gang(members, member) == [1 + mib * MIB // _native.WINDOW] * members


@pytest.mark.slow
@pytest.mark.timeout(200)
def test_every_dtype_and_operator_gets_the_bits_of_the_host(gang, make_gpu):
    def member(group):
        gpu, merges, calls = with_windows(make_gpu), count_merges(), 0
        _native.use_windows_from(0)
        twin = group.subgroup(range(group.size))
        for index, dtype in enumerate(DTYPES):
            # Random bits bring subnormal numbers, infinities and NaNs.
            bits = np.random.default_rng(group.rank).integers(256, size=48_000, dtype=np.uint8)
            ops = operators_for(dtype)
            if make_gpu is FakeGpu:  # whose compiler is slow
                ops = {ops[index % len(ops)]} | {"mean"}.intersection(ops)
            for op in sorted(ops):
                with np.errstate(all="ignore"):
                    for values in (sample(group.rank, (20_001,), dtype, op), bits.view(dtype)):
                        assert_bits_of_the_host(group, twin, gpu, values, op)
                        calls += 1
        assert len(merges) == calls > 0

    gang(3, member)


def test_subgroups_reduce_at_the_same_time(gang, make_gpu):
    def member(group):
        gpu, merges = with_windows(make_gpu), count_merges()
        backwards = group.subgroup([1, 0])
        x, y = gpu.put(ramp(group.rank)), gpu.put(ramp(10 * group.rank))
        for _ in range(3):
            futures = [group.all_reduce_async(x), backwards.all_reduce_async(y)]
            assert [future.result() for future in futures]
        assert (gpu.get(x) == 8 * ramp(0) + 4).all() and (gpu.get(y) == 8 * ramp(0) + 40).all()
        return len(merges)

    assert gang(2, member) == [6, 6]


def test_a_member_with_host_arrays_or_tcp_keeps_all_from_the_windows(gang, make_gpu):
    def member(group, on_host):
        gpu, merges = with_windows(make_gpu), count_merges()
        put, get = (np.array, np.array) if group.rank == on_host else (gpu.put, gpu.get)
        assert (get(group.all_reduce(put(ramp(group.rank)))) == 2 * ramp(0) + 1).all()
        return len(merges)

    assert gang(2, member, 1) == gang(2, member, None, transport="tcp") == [0, 0]


@pytest.mark.parametrize("lacking", ["compiler", "memory", "peer access", "true peer access"])
def test_all_go_through_the_host_if_one_member_lacks_something(gang, lacking):
    def refuse(*args):
        raise RuntimeError("refused")

    def member(group):
        gpu = with_windows(FakeGpu)
        if group.rank == 1:
            owner, name, instead = {
                "compiler": (fake_cuda.nvrtc, "createProgram", refuse),
                "memory": (fake_cuda.runtime, "malloc", refuse),
                "peer access": (fake_cuda.driver, "open_handle", refuse),
                "true peer access": (
                    fake_cuda.driver,
                    "open_handle",
                    lambda handle: fake_cuda.runtime.malloc(2 * _native.WINDOW),
                ),
            }[lacking]
            setattr(owner, name, instead)
        for _ in range(2):
            assert (gpu.get(group.all_reduce(gpu.put(ramp(group.rank)))) == 2 * ramp(0) + 1).all()
        return {"download", "merge"}.intersection(gpu.cuda.log)

    assert gang(2, member) == [{"download"}] * 2


def test_a_later_generation_closes_the_mapping_of_a_dead_member(gang):
    def member(group):
        gpu = with_windows(FakeGpu)
        x = group.all_reduce(gpu.put(ramp(0)))
        before = len(gpu.cuda.mapped)
        group.barrier()
        if group.rank == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        group.failure(timeout=30)
        assert (gpu.get(group.rejoin().all_reduce(x)) == 6 * ramp(0)).all()
        return before, len(gpu.cuda.mapped)

    *survivors, _ = gang.start(3, member, min_size=2)
    assert [process.result() for process in survivors] == [(2, 1)] * 2


def test_a_slow_member_takes_no_result_from_the_window_of_one_that_has_failed(gang):
    """Rank 0 has done all of its part when it times out, and may then reuse its window."""

    def member(group):
        gpu = with_windows(FakeGpu)
        x = group.all_reduce(gpu.put(ramp(group.rank)))
        group.barrier()
        copy = fake_cuda.runtime.memcpyAsync

        def late_copy(target, source, *rest):
            if source in gpu.cuda.mapped:
                group.failure(timeout=30)
            copy(target, source, *rest)

        if group.rank == 1:
            fake_cuda.runtime.memcpyAsync = late_copy
        group.all_reduce(x, timeout=30 if group.rank else 0.5)

    assert [type(error) for error in gang.outcomes(2, member)] == [gangline.CallTimeout] * 2
