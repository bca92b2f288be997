import copy
import os
import signal

import pytest

pytestmark = pytest.mark.slow


def network():
    import torch

    torch.manual_seed(0)
    return torch.nn.Sequential(*(torch.nn.Linear(32, 32) for _ in range(6)))


def train(model, rank, steps):
    import torch

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(steps):
        optimizer.zero_grad()
        x = torch.randn(4, 32, generator=torch.Generator().manual_seed(100 * rank + step))
        (model(x) - x).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def test_trains_the_model_that_gloo_does(job):
    def member(rank):
        import torch
        from torch.nn.parallel import DistributedDataParallel as DDP

        ours = DDP(network(), bucket_cap_mb=0.004)
        gloo = DDP(network(), process_group=torch.distributed.new_group(backend="gloo"))
        torch.testing.assert_close(train(ours, rank, 5), train(gloo, rank, 5))
        assert not torch.allclose(ours.module[0].weight, train(network(), rank, 5)["0.weight"])

    job(3, member)


def test_power_sgd_makes_its_calls_in_one_order_over_many_buckets(job):
    def member(rank):
        import torch
        from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook as power

        def trained(**buckets):
            model = torch.nn.parallel.DistributedDataParallel(copy.deepcopy(first), **buckets)
            state = power.PowerSGDState(None, start_powerSGD_iter=2)
            model.register_comm_hook(state, power.powerSGD_hook)
            return torch.cat([weight.flatten() for weight in train(model, rank, 20).values()])

        first = network()
        weights = trained(bucket_cap_mb=0.004)
        assert weights.isfinite().all() and torch.equal(weights, trained(bucket_cap_mb=0.004))
        return weights.tolist()

    one, other = job(2, member)
    assert one == other


def test_ddps_own_all_reduce_overlaps_the_backward_pass(job):
    def member(rank):
        import torch
        import torch.distributed as dist

        model = torch.nn.parallel.DistributedDataParallel(network(), bucket_cap_mb=0.004)
        train(model, rank, 2)
        loss = model(torch.ones(1, 32)).sum()
        # Rank 1 starts only when rank 0 has got past its first buckets, to the first layer.
        if rank == 0:
            model.module[0].weight.register_hook(lambda _: dist.send(torch.ones(1), 1))
        else:
            dist.recv(torch.ones(1), 0)
        loss.backward()
        return model.module[0].weight.grad.tolist()

    one, other = job(2, member)
    assert one == other


@pytest.mark.parametrize("victim", [0, 2])
def test_backward_raises_with_the_name_of_a_dead_rank(ranks, victim):
    def member(rank):
        import torch

        model = torch.nn.parallel.DistributedDataParallel(network())
        train(model, rank, 3)
        loss = model(torch.ones(1, 32)).sum()
        torch.distributed.barrier()
        if rank == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(RuntimeError) as caught:
            loss.backward()
        return str(caught.value)

    members = ranks(3, member, embedded=True)  # rank 0 has started the coordinator
    dead = members.pop(victim)
    for survivor in members:
        assert (
            f"rank {victim} (host {os.uname().nodename}, pid {dead.pid}) died" in survivor.result()
        )
