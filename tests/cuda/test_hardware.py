"""What only a real GPU can show. The members share one card."""

import signal
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import gangline
from tests.support.gang import tell
from tests.support.gpus import RealGpu

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(150)]

MIB = 1 << 20


@pytest.mark.parametrize("length", [10, 4 * MIB])
def test_any_stream_from_any_thread(gang, length):
    def member(group):
        gpu = RealGpu()
        Stream = gpu.cupy.cuda.Stream

        def work(stream):
            with stream:
                x = gpu.cupy.zeros(length, "float32")
                gpu.fill_late(x, 1)
                assert (group.all_reduce(x) == 2).all()
                gpu.fill_late(x, 2)
                assert (group.all_gather(x) == 2).all()

        chosen = Stream(non_blocking=True).use()
        group.all_gather(gpu.cupy.zeros(length))
        assert gpu.cupy.cuda.get_current_stream() == chosen
        with ThreadPoolExecutor(1) as pool:
            for stream in (Stream.null, Stream.ptds, Stream(), Stream(non_blocking=True)):
                work(stream)
                pool.submit(work, stream).result()

    gang(2, member)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_call_does_not_wait_for_other_streams(gang, transport):
    def member(group):
        gpu = RealGpu()
        x = group.all_reduce(gpu.put(np.ones(8 * MIB, np.float32)))
        with gpu.cupy.cuda.Stream(non_blocking=True) as busy:
            gpu.delay(3)
        group.all_reduce(x)
        assert not busy.done

    gang(2, member, transport=transport)


@pytest.mark.parametrize("length", [10, 4 * MIB])
def test_torch_tensors_on_a_side_stream(gang, length):
    def member(group):
        import torch

        with torch.cuda.stream(torch.cuda.Stream()):
            for dtype in (torch.float32, torch.bfloat16, torch.int64):
                table = torch.zeros(length, 2, dtype=dtype, device="cuda")
                for x in (table[:, 0], table):
                    torch.cuda._sleep(100_000_000)
                    x.fill_(1)
                    assert group.all_reduce(x) is x
                    assert (x == 2).all()
                gathered = group.all_gather(table)
                assert (gathered.dtype, gathered.is_cuda) == (dtype, True)
                assert torch.equal(gathered, torch.cat([table, table]))
                assert (group.reduce_scatter(table) == 4).all()
        assert len(group.all_gather(torch.zeros(0, 3, device="cuda"))) == 0

    gang(2, member)


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_survivors_of_a_kill_carry_on_with_the_same_gpu(gang, transport):
    def member(group):
        cupy = RealGpu().cupy
        x = group.all_reduce(cupy.zeros(16 * MIB, "float32"))
        tell()
        with pytest.raises(gangline.GroupAborted) as caught:
            while True:
                group.all_reduce(x)
        x.fill(1)
        group = group.rejoin()
        assert (group.all_reduce(x) == 2).all()
        return caught.value.reason, caught.value.rank

    *survivors, victim = gang.start(3, member, min_size=2, transport=transport)
    for process in (*survivors, victim):
        process.hear()
    time.sleep(0.05)
    victim.signal(signal.SIGKILL)
    assert [process.result() for process in survivors] == [("died", 2)] * 2


def test_a_real_cuda_error_is_the_cause(gang):
    def member(group):
        gpu = RealGpu()
        x = group.all_reduce(gpu.put(np.ones(10)))
        group.barrier()
        if group.rank == 1:
            crash = gpu.cupy.RawKernel('extern "C" __global__ void f() { __trap(); }', "f")
            crash.compile()
            gpu.delay(0.1)
            crash((1,), (1,), ())
        try:
            group.all_reduce(x)
        except Exception as error:
            return error if group.rank == 0 else str(error)

    seen, own = gang.outcomes(2, member)
    assert (seen.reason, seen.rank) == ("raised", 1)
    assert "cudaError" in own and own in str(seen)


def test_the_status_page_can_learn_how_busy_the_gpu_is():
    from gangline._control.usage import measure

    assert 0 <= measure(["0"])["0"] <= 1


def test_a_result_for_pytorch_is_its_own_and_needs_no_room_in_cupys_pool(gang):
    def member(group):
        import torch

        RealGpu().cupy.get_default_memory_pool().set_limit(size=1)
        x, side = torch.ones(2 * MIB, device="cuda"), torch.cuda.Stream()
        result = group.all_gather(x[::2])
        address = result.data_ptr()
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000_000)
        result.record_stream(side)
        del result
        assert torch.empty_like(x).data_ptr() != address

    gang(2, member)


def test_arrays_of_other_libraries(gang):
    def member(group):
        gpu = RealGpu()
        x = gpu.put(np.arange(6))
        strided = x[::2]
        only_interface = SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
        only_dlpack = SimpleNamespace(__dlpack__=x.__dlpack__, __dlpack_device__=lambda: (2, 0))

        def on_a_new_thread():
            group.all_reduce(only_interface)
            group.all_gather(strided)
            group.all_reduce(only_dlpack)
            return gpu.cupy.cuda.driver.ctxGetCurrent()

        with ThreadPoolExecutor(1) as pool:
            assert not pool.submit(on_a_new_thread).result()  # it is left as it was found
        return gpu.get(x).tolist()

    assert gang(2, member) == [[0, 4, 8, 12, 16, 20]] * 2


def test_a_long_kernel_holds_up_neither_rejoin_nor_close(gang):
    def member(group):
        gpu = RealGpu()
        for length in (10, 4 * MIB):
            group.all_reduce(gpu.put(np.ones(length, np.float32)))
        group.barrier()
        with gpu.cupy.cuda.Stream(non_blocking=True) as busy:
            gpu.delay(20)
        group.abort()
        group.rejoin().close()
        return busy.done

    assert gang(2, member) == [False, False]
