"""States that hold cupy arrays, torch tensors, models and optimizers."""

import os
import signal

import pytest

from gangline.elastic import State, run
from tests.support.gang import hear, tell

ON_CPU = pytest.param("cpu", marks=pytest.mark.slow)
ON_GPU = pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.slow])


def with_a_spare(gang, member, *args):
    """Runs two members, of which rank 1 dies, and a spare. Returns the results of the living."""
    settings = {"address": gang.address, "group": gang.name(), "size": 2}
    first, second = (gang.spawn(member, settings | {"rank": rank}, *args) for rank in (0, 1))
    assert second.hear() == "about to die"
    spare = gang.spawn(member, settings, *args)
    gang.await_state("spare", spare)
    second.tell()
    return first.result(), spare.result()


def die():
    tell("about to die")
    hear()
    os.kill(os.getpid(), signal.SIGKILL)


def fit(settings, device, disturbed):
    import torch

    torch.manual_seed(settings.get("rank", 9))
    layers = torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 1)
    model = torch.nn.Sequential(*layers).to(device)
    scale = torch.nn.Parameter(torch.rand((), device=device))
    parameters = [*model.parameters(), scale]
    optimizer = torch.optim.Adam(parameters, lr=0.1)
    schedule = torch.optim.lr_scheduler.MultiStepLR(optimizer, [2, 5])

    def train(group, state):
        while state["step"] < 8:
            x = torch.randn(6, 4, generator=torch.Generator().manual_seed(state["step"])).to(device)
            (scale * model(x) - x[:, :1] - group.rank).square().mean().backward()
            if disturbed and (group.generation, group.rank, state["step"]) == (0, 1, 4):
                die()
            gradients = [parameter.grad.cpu() for parameter in parameters]
            group.all_reduce(gradients, "mean")
            for parameter, mean in zip(parameters, gradients, strict=True):
                parameter.grad.copy_(mean)
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            state["step"] += 1
            if state["step"] == 2:
                turned = torch.arange(6, dtype=torch.bfloat16, device=device).reshape(2, 3).T
                state["odd"] = [turned, torch.tensor(True), torch.empty(0, 2)]
            state.commit()

    state = State(model=model, optimizer=optimizer, schedule=schedule, scale=scale, step=0)
    run(train, state, **settings)
    tensors = [*model.state_dict().values(), scale, *state["odd"]]
    return [(tensor.tolist(), str(tensor.dtype), tensor.device.type) for tensor in tensors]


@pytest.mark.timeout(240)
@pytest.mark.parametrize("device", [ON_CPU, ON_GPU])
def test_a_model_and_its_optimizer_end_with_the_bits_of_an_undisturbed_run(gang, device):
    pytest.importorskip("torch")
    settings = {"address": gang.address, "group": gang.name(), "size": 2}
    calm = [gang.spawn(fit, settings | {"rank": rank}, device, False) for rank in (0, 1)]
    assert with_a_spare(gang, fit, device, True) == tuple(member.result() for member in calm)


def count_with_cupy(settings):
    import cupy

    given = cupy.zeros((1000, 2))[:, 0]

    def train(group, state):
        if group.generation == 0:
            given[:] = 1
            state["made"] = [cupy.arange(6, dtype="f2").reshape(2, 3).T, cupy.array(7), given[:0]]
            state.commit()
            given[:] = state["made"][0][:] = 9
            group.barrier()
            if group.rank == 1:
                die()
        group.barrier()

    state = State(given=given)
    run(train, state, **settings)
    assert state["given"] is given and all(isinstance(a, cupy.ndarray) for a in state["made"])
    return float(given.sum()), [array.tolist() for array in state["made"]]


@pytest.mark.gpu
def test_cupy_arrays_are_rolled_back_and_reach_a_spare(gang):
    wanted = (1000, [[[0, 3], [1, 4], [2, 5]], 7, []])
    assert with_a_spare(gang, count_with_cupy) == (wanted, wanted)
