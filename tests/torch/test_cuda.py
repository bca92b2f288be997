"""The backend on CUDA tensors. The ranks share one GPU."""

import os

import pytest

from tests.support.gpus import nccl_on_one_gpu

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(120)]


def every_call(rank, device, length, background):
    """Returns what each call leaves. The inputs are still being computed when it is made."""
    import torch
    import torch.distributed as dist

    def new(count=length, dtype=torch.float32):
        values = (torch.arange(2 * count) % 50 + rank).to(device, dtype)
        if values.is_cuda:
            torch.cuda._sleep(2_000_000)
        return values.mul_(2)

    def left(call, output, *arguments):
        work = call(*arguments, async_op=background)
        if background:
            work.wait()
        return [each.cpu() for each in (output if isinstance(output, list) else [output])]

    two = [new(), new()]
    results = [
        left(dist.all_reduce, x := new(), x),
        left(dist.all_reduce, x := new(dtype=torch.bfloat16), x, dist.ReduceOp.AVG),
        left(dist.all_reduce, x := new(), x[::2], dist.ReduceOp.MAX),
        left(dist.reduce, x := new(), x, 1),
        left(dist.broadcast, x := new(dtype=torch.int64), x, 1),
        left(dist.all_gather, two, two, new()),
        left(dist.all_gather_into_tensor, x := new(2 * length), x, new()),
        left(dist.reduce_scatter_tensor, x := new(), x, new(2 * length)),
        left(dist.all_to_all_single, x := new(), x, new()),
        left(dist.all_to_all, two, two, [new(), new() + 1]),
        left(dist.gather, two, new(), None if rank else two),
        left(dist.scatter, x := new(), x, None if rank else [new(), new() + 1]),
    ]
    x = new()
    pair = [dist.P2POp(dist.isend, new(), 1 - rank), dist.P2POp(dist.irecv, x, 1 - rank)]
    for work in dist.batch_isend_irecv(pair):
        work.wait()
    return [*results, [x.cpu()]]


def test_every_call_gives_what_it_gives_on_the_cpu(job):
    def member(rank):
        import torch

        for length in (6, 3 << 19):
            expected = every_call(rank, "cpu", length, False)
            for background in (False, True):
                with torch.cuda.stream(torch.cuda.Stream() if background else None):
                    got = every_call(rank, "cuda", length, background)
                torch.testing.assert_close(got, expected, rtol=0, atol=0)

    job(2, member)


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_training_ends_with_the_weights_of_one_process(job, wrapper):
    def member(rank):
        import torch
        from torch import nn
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        def train(wrap, rows):
            torch.manual_seed(0)
            layers = [nn.Linear(8, 1024), nn.Tanh(), nn.Linear(1024, 1024), nn.Linear(1024, 1)]
            model = wrap(nn.Sequential(*layers).to("cuda", torch.float64))
            optimizer = torch.optim.SGD(model.parameters(), lr=0.001)
            for _ in range(10):
                x = torch.randn(64, 8, dtype=torch.float64)[rows].cuda()
                optimizer.zero_grad()
                nn.functional.mse_loss(model(x), x[:, :1] * x[:, 1:2]).backward()
                optimizer.step()
            return [getattr(each, "full_tensor", each.detach)() for each in model.parameters()]

        wrap = {
            "DDP": lambda net: nn.parallel.DistributedDataParallel(net, bucket_cap_mb=2),
            "FSDP2": lambda net: fully_shard(net, mesh=init_device_mesh("cuda", (2,))),
        }[wrapper]
        torch.cuda.set_device(0)
        together, alone = train(wrap, slice(rank, None, 2)), train(lambda net: net, slice(None))
        torch.testing.assert_close(together, alone, rtol=0, atol=1e-12)

    job(2, member)


def test_nccl_can_have_a_group_beside_it_but_no_share_of_one(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        os.environ.update(nccl_on_one_gpu())
        with pytest.raises(ValueError, match="cannot share a process group"):
            dist.new_group(backend="cpu:gangline,cuda:nccl")
        x = torch.ones(3, device="cuda")
        dist.all_reduce(x, group=dist.new_group(backend="nccl"))
        dist.all_reduce(x)
        return x.tolist()

    assert job(2, member) == [[4] * 3] * 2
