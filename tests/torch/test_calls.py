"""What the calls of torch.distributed do on the backend, beyond PyTorch's own suite."""

import threading
from datetime import timedelta
from itertools import product

import pytest

import gangline
from tests.support.gang import hear, tell

pytestmark = pytest.mark.slow


def test_large_tensors_are_not_copied(job):
    def member(rank):
        import tracemalloc

        import torch
        import torch.distributed as dist

        x, both = torch.full([1 << 20], rank + 1.0), torch.empty(2 << 20)
        calls = [
            lambda: dist.all_gather_into_tensor(both, x),
            lambda: dist.all_reduce(x),
            lambda: dist.all_reduce(x, async_op=True).wait(),
            lambda: dist.broadcast(x.add_(rank), 1),
            lambda: dist.recv(x, 0) if rank else dist.send(x.add_(1), 1),
        ]
        tracemalloc.start()  # it sees numpy's allocations, and the profiler sees torch's
        with torch.autograd.profiler.profile(profile_memory=True) as profile:
            for call in calls:
                call()
            peak = tracemalloc.get_traced_memory()[1]
        peak += max(event.cpu_memory_usage for event in profile.function_events)
        assert peak < x.nbytes / 2
        return x.unique().tolist(), both[:: 1 << 20].tolist()

    assert job(2, member) == [([8], [1, 2])] * 2


def test_asynchronous_calls_return_at_once_and_keep_their_order(ranks):
    def member(rank):
        import torch
        import torch.distributed as dist

        x, parts = torch.tensor([rank + 1.0]), [torch.empty(1), torch.empty(1)]
        if rank == 1:
            hear()
        works = [
            dist.all_reduce(x, async_op=True),
            dist.all_gather(parts, x, async_op=True),
            dist.barrier(async_op=True),
            dist.all_reduce(x, dist.ReduceOp.PRODUCT, async_op=True),
        ]
        if rank == 0:
            with pytest.raises(RuntimeError, match="timed out"):
                works[0].wait(timedelta(milliseconds=10))
            assert not any(work.is_completed() for work in works)
            tell()
        dist.all_reduce(x)
        assert all(work.is_completed() and work.is_success() for work in works)
        assert works[0].get_future().wait()[0] is x
        return x.item(), [part.item() for part in parts]

    first, second = ranks(2, member)
    first.hear()
    second.tell()
    assert first.result() == second.result() == (18, [3, 3])


def test_an_asynchronous_call_on_copies_returns_at_once_and_keeps_its_order(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        parts = [torch.arange(2.0) + 10 * to + rank for to in range(2)]
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        dist.reduce_scatter(parts[rank], parts, async_op=True)
        if rank == 0:
            dist.send(torch.ones(1), 1)
        dist.all_reduce(parts[rank])
        return parts[rank].tolist()

    assert job(2, member) == [[22, 26]] * 2


def test_an_asynchronous_call_keeps_the_memory_that_its_tensor_gives_up(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        x = torch.ones(16 << 20)
        if rank == 1:
            dist.recv(torch.empty(1), 0)
        work = dist.all_reduce(x, async_op=True)
        if rank == 0:
            x.data = torch.zeros(1)
            dist.send(torch.ones(1), 1)
        work.wait()
        return x.unique().tolist()

    assert job(2, member) == [[0], [2]]


def test_earlier_work_is_complete_when_a_blocking_call_returns(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        x, incomplete = torch.zeros(1), 0
        for _ in range(1000):
            work = dist.all_reduce(x, async_op=True)
            dist.all_reduce(x)
            incomplete += not work.is_completed()
        return incomplete

    assert job(2, member) == [0, 0]


def test_a_futures_callback_may_wait_for_a_later_call(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        def again(future):
            return dist.all_reduce(future.value()[0], async_op=True).get_future().wait()

        def chain():
            return (
                dist.all_reduce(torch.ones(1), async_op=True).get_future().then(again).then(again)
            )

        # Rank 0 has its callbacks in place before rank 1 lets the first call end.
        if rank == 0:
            future = chain()
            dist.send(torch.ones(1), 1)
        else:
            dist.recv(torch.ones(1), 0)
            future = chain()
        return future.wait()[0].item()

    assert job(2, member) == [8, 8]


def test_scattering_gathering_and_sparse_calls_on_awkward_tensors(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        out = torch.empty(2, 2, dtype=torch.bfloat16).T
        dist.reduce_scatter_tensor(out, torch.arange(8.0).view(4, 2).bfloat16(), dist.ReduceOp.AVG)
        assert out.tolist() == torch.arange(8.0).view(2, 2, 2)[rank].tolist()
        for sizes in ([2, 2], [1, 3]):
            out = torch.empty(sizes[rank])
            dist.reduce_scatter(out, [torch.full([n], n + rank * 1.0) for n in sizes])
            assert out.tolist() == [2 * sizes[rank] + 1] * sizes[rank]
        parts = [torch.empty(0), torch.empty(1)]
        dist.all_gather(parts, torch.full([rank], 7.0, requires_grad=True))
        assert [part.tolist() for part in parts] == [[], [7]]
        with torch.inference_mode():
            out = torch.empty(2, dtype=torch.float8_e5m2)
            dist.all_gather_into_tensor(
                out, torch.tensor([rank]).to(out.dtype), async_op=True
            ).wait()
            assert out.float().tolist() == [0, 1]
        sparse = torch.tensor([[1.0, 0], [0, rank]]).to_sparse()
        dist.all_reduce(sparse, async_op=True).wait()
        assert sparse.to_dense().tolist() == [[2, 0], [0, 1]]

    job(2, member)


def test_functional_collectives_and_device_meshes_work(job):
    def member(rank):
        import torch
        from torch.distributed.tensor import DTensor, Partial, Shard, init_device_mesh

        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("outer", "inner"))["inner"]
        terms = DTensor.from_local(torch.arange(4.0) + rank, mesh, [Partial()])
        sharded = terms.redistribute(mesh, [Shard(0)])
        assert torch.equal(sharded.full_tensor(), terms.full_tensor())
        return sharded.to_local().tolist()

    assert job(4, member) == [[1, 3], [5, 7], [5, 7], [9, 11]]


def test_reduce_changes_only_the_roots_tensor(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        for length, root, background in product([5, 100_000], range(3), [False, True]):
            base = torch.arange(length)
            x = base * (rank + 1)
            if work := dist.reduce(x, root, async_op=background):
                work.wait()
            assert torch.equal(x, base * (6 if rank == root else rank + 1))

    job(3, member)


def test_a_shard_may_lie_inside_the_whole_tensor_as_in_fsdp(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        for length, background in product([4, 100_000], [False, True]):
            base = torch.arange(3.0 * length)
            whole = base * (rank + 1)
            shard = whole.chunk(3)[rank]
            with torch.autograd.profiler.profile(profile_memory=True) as profile:
                works = [
                    dist.reduce_scatter_tensor(shard, whole, dist.ReduceOp.AVG, None, background),
                    dist.all_gather_into_tensor(whole, shard, None, background),
                ]
                for work in filter(None, works):
                    work.wait()
            assert torch.equal(whole, base * 2)
            assert not any(event.cpu_memory_usage > 0 for event in profile.function_events)

    job(3, member)


@pytest.mark.parametrize("background", [False, True])
def test_outputs_may_share_memory_with_inputs_or_each_other_or_be_strided(job, background):
    def member(rank):
        import torch
        import torch.distributed as dist

        def of(rank):
            return torch.arange(8).view(4, 2) + 10 * rank

        def call(collective, *arguments, **options):
            if work := collective(*arguments, **options, async_op=background):
                work.wait()

        both, total, other = torch.cat([of(0), of(1)]), of(0) + of(1), 1 - rank

        x = of(rank)
        call(dist.all_to_all_single, x, x)
        assert torch.equal(x, torch.cat([of(0).chunk(2)[rank], of(1).chunk(2)[rank]]))
        x = of(rank)
        call(dist.reduce_scatter_tensor, x.chunk(2)[other], x)
        assert torch.equal(x.chunk(2)[other], total.chunk(2)[rank])
        assert torch.equal(x.chunk(2)[rank], of(rank).chunk(2)[rank])
        parts = list(of(rank).chunk(2))
        call(dist.reduce_scatter, parts[rank], parts)
        assert torch.equal(parts[rank], total.chunk(2)[rank])
        x = of(rank).repeat(2, 1)
        call(dist.all_gather_into_tensor, x, x.chunk(2)[other])
        assert torch.equal(x, both)
        x = of(9)
        call(dist.all_gather, [x, x], of(rank))
        assert torch.equal(x, of(1))
        parts = [of(rank), of(rank)]
        call(dist.gather, parts[0], parts if rank == 1 else None, dst=1)
        assert torch.equal(parts[0], of(0)) and torch.equal(parts[1], of(rank))
        parts = [of(2 * rank), of(2 * rank + 1)]
        call(dist.scatter, parts[0], parts if rank == 1 else None, src=1)
        assert torch.equal(parts[0], of(2 + rank))

        columns = torch.full([4, 2, 3], -1)
        call(dist.all_gather, [columns[..., 0], columns[..., 2]], of(rank).T.contiguous().T)
        assert torch.equal(columns, torch.stack([of(0), torch.full([4, 2], -1), of(1)], 2))
        x = torch.empty(2, 8, dtype=torch.int64).T
        call(dist.all_gather_into_tensor, x, of(rank))
        assert torch.equal(x, both)

    job(2, member)


def test_a_call_that_copies_its_tensors_sees_the_results_of_earlier_calls(ranks):
    def member(rank):
        import torch
        import torch.distributed as dist

        x, out = (torch.arange(4).view(2, 2) * (rank + 1)).T, torch.empty(4, 2, dtype=torch.int64)
        if rank == 1:
            hear()
        dist.all_reduce(x, async_op=True)
        if rank == 0:
            tell()
        dist.all_gather_into_tensor(out, x, async_op=True).wait()
        return out.tolist()

    first, second = ranks(2, member)
    first.hear()
    second.tell()
    assert first.result() == second.result() == [[0, 6], [3, 9]] * 2


def test_a_tensors_storage_can_be_resized_after_a_call(job):
    """FSDP frees a parameter's memory in this way. `Tensor.numpy()` would forbid it for ever."""

    def member(rank):
        import torch
        import torch.distributed as dist

        class Subclass(torch.nn.Parameter):
            pass

        for wrap, dtype in product([torch.clone, Subclass], [torch.float32, torch.bfloat16]):
            x, both = wrap(torch.arange(2, dtype=dtype) + rank), wrap(torch.empty(4, dtype=dtype))
            dist.all_gather_into_tensor(both, x)
            dist.all_reduce(x, async_op=True).wait()
            dist.recv(both, 0) if rank else dist.send(both, 1)
            assert (x.tolist(), both.tolist()) == ([1, 3], [0, 1, 1, 2])
            for storage in (x.untyped_storage(), both.untyped_storage()):
                assert storage.resize_(0).size() == 0
            with pytest.raises(TypeError, match="no memory"):
                dist.all_reduce(x)

    job(2, member)


def test_a_call_refused_on_one_rank_never_lets_the_next_take_its_place(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        x = torch.ones(2)
        if rank == 0:
            with pytest.raises(ValueError, match="a tensor for each of 2 ranks, not 1"):
                dist.all_gather([x.clone()], x)
        with pytest.raises(gangline.CallMismatch) as caught:
            dist.all_gather([x.clone(), x.clone()], x)
        assert isinstance(caught.value, RuntimeError)

    job(2, member)


def test_the_process_groups_timeout_names_the_late_rank(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        hasty = dist.new_group(timeout=timedelta(seconds=0.5))
        if rank == 0:
            with pytest.raises(gangline.CallTimeout, match="rank 1"):
                dist.all_reduce(torch.ones(1), group=hasty)
        dist.barrier()  # the default group lives on

    job(2, member)


def test_destroying_finishes_calls_and_leaves_no_thread(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        x, parts = torch.ones(1), [torch.empty(1), torch.empty(1)]
        dist.new_group()
        dist.irecv(torch.empty(1), 1 - rank)
        dist.all_reduce(x, async_op=True)
        dist.all_gather(parts, x, async_op=True)
        dist.destroy_process_group()
        return [part.item() for part in parts], threading.active_count()

    assert job(2, member) == [([2, 2], 1)] * 2


def test_each_operator_gives_its_own_result(job):
    """PyTorch's own tests of `all_reduce` never look at the values."""
    expected = {"SUM": 22, "PRODUCT": 120, "MIN": 10, "MAX": 12, "BAND": 8, "BOR": 14, "BXOR": 6}

    def member(rank):
        import torch
        import torch.distributed as dist

        def reduced(value, name, background):
            x = torch.tensor(value)
            if work := dist.all_reduce(x, getattr(dist.ReduceOp, name), async_op=background):
                work.wait()
            return x.item()

        for background in (False, True):
            assert {op: reduced(10 + 2 * rank, op, background) for op in expected} == expected
            assert reduced(rank + 0.0, "AVG", background) == 0.5
            assert reduced(rank == 1, "SUM", background) is True

    job(2, member)
