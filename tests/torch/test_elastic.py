"""One DDP job meets every kind of fault, and must end as an undisturbed process does."""

import contextlib
import os
import signal
from functools import partial

import numpy as np
import pytest

import gangline
from gangline import elastic
from tests.support.gang import hear, tell
from tests.support.gpus import nccl_on_one_gpu

pytestmark = [pytest.mark.slow, pytest.mark.timeout(180)]

# An epoch has three batches of 10 and one of 2, so shares are uneven and some are empty.
SAMPLES, BATCH, EPOCHS = 32, 10, 6
# In each generation: the step, the place in it, the rank, and what happens there.
# Rank 3 is never hit. A spare takes the free rank each time, until none is left.
FAULTS = [
    (2, "before backward", 1, signal.SIGKILL),
    (3, "in backward", 0, signal.SIGKILL),
    (7, "after backward", 2, signal.SIGKILL),
    (9, "before backward", 0, signal.SIGKILL),
    (10, "in backward", 2, signal.SIGKILL),
    (11, "after backward", 0, signal.SIGKILL),
    (13, "in backward", 1, signal.SIGSTOP),
    (15, "after commit", 0, signal.SIGKILL),  # the last step of an epoch
]
JOIN_STEP = 18


def new_state(seed, device="cpu"):
    import torch
    from torch import nn

    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.unused = nn.Linear(6, 40), nn.Linear(2, 2)
            self.rest = nn.Sequential(nn.Tanh(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 1))

        def forward(self, x, in_backward):
            hidden = self.first(x)
            hidden.register_hook(lambda _: in_backward())  # later layers' buckets are under way
            return self.rest(hidden)

    torch.set_num_threads(1)
    torch.manual_seed(seed)
    net = Network().double().to(device)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.02)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)
    sampler = elastic.Sampler(SAMPLES, BATCH)
    return elastic.State(net=net, optimizer=optimizer, scheduler=scheduler, sampler=sampler, step=0)


def dataset():
    import torch

    x = torch.randn(SAMPLES, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
    return torch.utils.data.TensorDataset(x, x[:, :1] * x[:, 1:2])


def weights(state):
    parameters = state["net"].parameters()
    return np.concatenate([each.detach().cpu().numpy().ravel() for each in parameters])


def undisturbed():
    """Plain PyTorch, on whole batches."""
    import torch

    state, data = new_state(0), dataset()
    with gangline.join() as alone:
        for _ in range(EPOCHS):
            for indices, _ in state["sampler"].batches(alone):
                x, y = data[indices]
                state["optimizer"].zero_grad()
                torch.nn.functional.mse_loss(state["net"](x, lambda: None), y).backward()
                state["optimizer"].step()
            state["scheduler"].step()
    return weights(state)


def member(backend, device, seed, settings, pauses=False):
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    os.environ.update(GLOO_SOCKET_IFNAME="lo", **nccl_on_one_gpu())
    state = new_state(seed, device)
    tell("ready")
    hear()
    sampler, optimizer = state["sampler"], state["optimizer"]
    loader = torch.utils.data.DataLoader(
        dataset(),
        batch_sampler=sampler,
        num_workers=1,
        prefetch_factor=4,
        multiprocessing_context="fork",
    )
    causes = []

    def train(group, state):
        def reach(place):
            for generation, (step, where, rank, number) in enumerate(FAULTS):
                if (generation, step, where, rank) == (group.generation, at, place, group.rank):
                    os.kill(os.getpid(), number)

        if pauses and group.generation == 0:
            tell("started")
            hear()
        with gangline.torch.process_group(group, backend):
            model = torch.nn.parallel.DistributedDataParallel(
                state["net"], find_unused_parameters=True, bucket_cap_mb=0.001
            )
            if group.generation % 2:
                model.register_comm_hook(None, allreduce_hook)
            while sampler.epoch < EPOCHS:
                for (x, y), weight in sampler.batches(group, loader):
                    at, x, y = state["step"], x.to(device), y.to(device)
                    if (at, group.size, pauses) == (JOIN_STEP, 3, True):
                        tell("shrunk")
                        hear()
                    optimizer.zero_grad()
                    for last in (False, True):  # the gradient is accumulated in two halves
                        with contextlib.nullcontext() if last else model.no_sync():
                            out = model(x, lambda last=last: reach("in backward") if last else None)
                            loss = torch.nn.functional.mse_loss(out, y) * weight / 2
                            reach("before backward")
                            loss.backward()
                    reach("after backward")
                    optimizer.step()
                    state["step"] += 1
                    state.commit()
                    reach("after commit")
                state["scheduler"].step()
        return group.size

    def recording(group, state):
        try:
            return train(group, state)
        except gangline.GroupAborted as error:
            causes.append((error.reason, error.rank))
            raise

    size = elastic.run(recording, state, grow=True, **settings)
    return os.getpid(), size, state["step"], causes, weights(state)


@pytest.mark.parametrize(
    ("backend", "device"),
    [
        ("gangline", "cpu"),
        ("gloo", "cpu"),
        pytest.param("gangline", "cuda", marks=pytest.mark.gpu),
        pytest.param("nccl", "cuda", marks=pytest.mark.gpu),
    ],
)
def test_kills_a_freeze_a_shrink_and_a_join_leave_the_weights_right(
    warm_members, gang, backend, device
):
    expected = gang.spawn(undisturbed).result()
    settings = {"address": gang.address, "group": gang.name(), "size": 4, "min_size": 3}
    settings["liveness"] = 3
    work = partial(member, backend, device)

    def start(seeds):
        """Lets them join only when all are ready, so that the first generation has all four."""
        members = [
            gang.spawn(work, seed, settings | {"rank": seed if seed < 4 else None}, seed == 3)
            for seed in seeds
        ]
        assert all(each.hear() == "ready" for each in members)
        for each in members:
            each.tell()
        return members

    survivor = start(range(4))[3]
    assert survivor.hear() == "started"
    spares = start(range(4, 3 + len(FAULTS)))
    gang.await_state("spare", *spares)
    survivor.tell()
    assert survivor.hear() == "shrunk"
    [newcomer] = start([99])
    gang.await_state("spare", newcomer)
    survivor.tell()

    pid, size, steps, causes, found = survivor.result()
    assert (pid, size, steps) == (survivor.pid, 4, 4 * EPOCHS)
    reasons = {signal.SIGKILL: "died", signal.SIGSTOP: "unresponsive"}
    assert causes == [*((reasons[number], rank) for *_, rank, number in FAULTS), ("resize", None)]
    assert np.abs(found - expected).max() < 1e-9
    assert np.array_equal(newcomer.result()[-1], found)
