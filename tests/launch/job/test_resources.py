import json
import os
import sys
from types import SimpleNamespace

import pynvml
import pytest

from gangline.launch._job.discovery import discover, visible_gpus
from gangline.launch._job.model import LaunchError
from gangline.launch._job.resources import allocate

UUID, MIG = "GPU-8932f937-d72c-4106-c12f-20bd9faed9f6", "MIG-GPU-8932f937/1/0"


def gpus(amounts, addresses):
    granted = allocate([{"gpu": amount} for amount in amounts], {"gpu": list(addresses)})
    return ["".join(devices.get("gpu", [])) for devices in granted]


def test_whole_devices_go_out_in_rank_order():
    assert gpus([1, 2, 0, 1], "abcde") == ["a", "bc", "", "d"]


def test_fractions_share_a_device_but_never_one_given_whole():
    assert gpus([0.5, 1, 0.25, 0.5, 0.75], "abc") == ["c", "a", "b", "c", "b"]


@pytest.mark.parametrize(("amount", "fit"), [(0.1, 10), (1 / 3, 3), (0.33, 3), (0.34, 2), (0.6, 1)])
def test_as_many_tasks_share_a_device_as_fit(amount, fit):
    assert gpus([amount] * (fit + 1), "ab") == ["a"] * fit + ["b"]


def test_a_shortage_of_any_kind_refuses_the_whole_gang():
    with pytest.raises(LaunchError, match=r"2 tasks need 2 fpga \(1 each\).* offers 1 \(x\)"):
        allocate([{"gpu": 1, "fpga": 1}] * 2, {"gpu": ["0", "1"], "fpga": ["x"]})


@pytest.mark.parametrize("amount", [-1, 1.5, float("nan"), float("inf")])
def test_an_amount_that_means_nothing_is_refused(amount):
    with pytest.raises(LaunchError, match="a whole number or a fraction below 1"):
        gpus([amount], "ab")


@pytest.mark.parametrize(
    ("variable", "entries"),
    [
        ("3,1", ["3", "1"]),
        (f"{UUID}, {MIG}", [UUID, MIG]),
        ("", []),
        ("-1", []),
        ("NoDevFiles", []),
        ("0,2,-1,1", ["0", "2"]),
    ],
)
def test_visible_devices_are_taken_as_written(variable, entries):
    assert visible_gpus(variable) == entries


def test_nvml_gives_uuids_and_the_instances_of_a_divided_gpu(monkeypatch):
    def instance(gpu, index):
        if index == 1:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return f"MIG-{index}"

    driver = SimpleNamespace(
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: f"GPU-{index}",
        nvmlDeviceGetMigMode=lambda gpu: [int(gpu == "GPU-1")] * 2,
        nvmlDeviceGetMaxMigDeviceCount=lambda gpu: 3,
        nvmlDeviceGetMigDeviceHandleByIndex=instance,
        nvmlDeviceGetUUID=str,
    )
    for name, function in vars(driver).items():
        monkeypatch.setattr(pynvml, name, function)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert discover({"gpu"})["gpu"] == ["GPU-0", "MIG-0", "MIG-2"]


@pytest.mark.parametrize(
    ("body", "mode", "problem"),
    [
        ("exit 3", 0o755, "exited with status 3"),
        ("echo 0,1", 0o755, "must print JSON"),
        ("""echo '{"name": "fpga", "addresses": [0]}'""", 0o755, r"\$.addresses\[0\]"),
        ("true", 0o644, "cannot be run: Permission denied"),
    ],
)
def test_a_bad_discovery_script_is_named(write, body, mode, problem):
    script = write("find.sh", f"#!/bin/sh\n{body}")
    script.chmod(mode)
    with pytest.raises(LaunchError, match=f"find.sh .*{problem}"):
        discover({"fpga"}, [script])


def test_a_kind_that_nothing_reports_asks_for_a_script():
    with pytest.raises(LaunchError, match=r"'fpga'.*--discovery"):
        discover({"fpga"})


def test_each_task_sees_only_its_own_devices(launch, write, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", f"3,{UUID}")
    write("find.sh", """#!/bin/sh\necho '{"name": "fpga", "addresses": ["f7"]}'""").chmod(0o755)
    write(
        "task.py",
        """
        import gangline, json, os
        with gangline.join() as group:
            seen = [group.devices, group.task_infos()[group.rank].devices]
            print(json.dumps([os.environ["CUDA_VISIBLE_DEVICES"], *seen]))
        """,
    )
    run = launch("-n 2 --gpus-per-task 1 --resource fpga=0.5 --discovery find.sh", "task.py")
    for rank, gpu in enumerate(["3", UUID]):
        devices = {"gpu": [gpu], "fpga": ["f7"]}
        assert json.loads(*run.expect(rf"^\[{rank}\] (.*)")) == [gpu, devices, devices]
    run.ends_with(0)


def test_tasks_are_pinned_to_their_cores(launch):
    cores = sorted(os.sched_getaffinity(0))[:2]
    code = "import os; print(*os.sched_getaffinity(0))"
    run = launch(f"-n {len(cores)} --cpus-per-task 1", sys.executable, "-c", code).ends_with(0)
    assert sorted(run.out.splitlines()) == [f"[{i}] {core}" for i, core in enumerate(cores)]


@pytest.mark.parametrize(("visible", "offered"), [("0,1,2,3", 4), ("", 0)])
def test_five_tasks_on_too_few_slots_are_refused_before_any_starts(
    launch, monkeypatch, visible, offered
):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    run = launch("-n 5 --gpus-per-task 1", "echo", "started").ends_with(2)
    assert f"5 tasks need 5 gpu (1 each), but this machine offers {offered}" in run.err
    assert run.out == ""
