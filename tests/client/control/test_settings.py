import os

import numpy as np
import pytest

import gangline
from gangline import JoinError, _native
from gangline._control.address import Server, folder_of, split_address
from gangline._control.settings import MOST_STREAMS, port_range, resolve

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "2"}
OPEN_MPI = {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "3"}
SBATCH = {"SLURM_PROCID": "0", "SLURM_NTASKS": "8"}
SRUN = SBATCH | {"SLURM_PROCID": "3", "SLURM_STEP_NUM_TASKS": "4"}


@pytest.mark.parametrize(
    ("env", "options", "rank", "size"),
    [
        (TORCHRUN, {}, 1, 2),
        (OPEN_MPI, {}, 2, 3),
        (SRUN, {}, 3, 4),
        (SBATCH, {}, None, None),
        (SRUN | OPEN_MPI, {}, 2, 3),
        (SRUN | OPEN_MPI | TORCHRUN, {}, 1, 2),
        ({"JOB_COMPLETION_INDEX": "4"}, {"size": 5}, 4, 5),
        ({"RANK": "gold"}, {}, None, None),
        (TORCHRUN, {"size": 8}, None, 8),
        (TORCHRUN, {"size": np.int64(2)}, 1, 2),
        (TORCHRUN | {"GANGLINE_RANK": ""}, {}, None, 2),
        (TORCHRUN | {"GANGLINE_RANK": "5", "GANGLINE_SIZE": "6"}, {}, 5, 6),
        ({"GANGLINE_RANK": "5", "GANGLINE_SIZE": "6"}, {"rank": 0, "size": None}, 0, 6),
    ],
)
def test_rank_and_size_come_from_the_nearest_source(env, options, rank, size):
    settings = resolve("somewhere", options, env)
    assert (settings.rank, settings.size) == (rank, size)


def test_variables_are_read_as_their_settings_types():
    texts = {"SPARE": "1", "LIVENESS": "2.5\r", "JOB": "007", "DEVICES": '{"gpu": ["0"]}'}
    env = {f"GANGLINE_{name}": text for name, text in texts.items()}
    got = resolve(None, {"token": "hush"}, env | {"GANGLINE_ADDRESS": "a:1", "GANGLINE_ROLE": ""})
    assert (got.address, got.spare, got.liveness, got.job) == ("a:1", True, 2.5, "007")
    assert (got.devices, got.role) == ({"gpu": ["0"]}, None)
    assert "hush" not in repr(got)


def test_numpy_numbers_serve_as_numbers():
    got = resolve("a", {"liveness": np.float64(2), "generation": np.int8(3), "spare": np.True_}, {})
    assert (got.liveness, got.generation, got.spare) == (2, 3, True)


@pytest.mark.parametrize("env", [{}, SBATCH, {"RANK": "0", "WORLD_SIZE": "1"}])
def test_a_lone_process_needs_no_address(env):
    assert resolve(None, {}, env).address is None


@pytest.mark.parametrize(("options", "env"), [({"size": 2}, {}), ({}, TORCHRUN), ({}, SRUN)])
def test_one_of_many_never_runs_alone_for_want_of_an_address(options, env):
    with pytest.raises(JoinError, match="GANGLINE_ADDRESS"):
        resolve(None, options, env)


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"size": 0}, "size"),
        ({"size": "four"}, "size"),
        ({"size": 2, "rank": 2}, "ranks 0 to 1"),
        ({"size": 2, "min_size": 3}, "more than size"),
        ({"group": ""}, "group"),
        ({"role": "a\udcff"}, "role must be valid Unicode"),
        ({"devices": {"gpu": ["\udcff"]}}, "devices must be valid Unicode"),
        ({"tls": "maybe"}, "true, false, 1 or 0"),
        ({"address": "https://a/path"}, "https://HOST:PORT"),
        ({"liveness": 0.1}, "liveness"),
        ({"call_timeout": float("nan")}, "call_timeout"),
        ({"transport": "udp"}, "transport"),
        ({"streams": 0}, "streams"),
        ({"streams": 65}, "streams"),
        ({"token": "a\r\nHost: b"}, "token"),
        ({"devices": {"gpu": [0]}}, "devices"),
        ({"info": bytes(1 << 17)}, "info takes"),
        ({"ports": "9-8"}, "ports.*'9-8'"),
        ({"ports": "9-"}, "ports"),
        ({"ports": 65536}, "ports.*65536$"),
        ({"advertise": "a:b"}, "advertise"),
        ({"address": "http://127.0.0.1:1"}, "HOST:PORT"),
        ({"address": "::1"}, "IPV6"),
        ({"address": "file://"}, "must name a folder"),
        ({"address": "file:/a"}, "file://DIR"),
    ],
)
def test_a_bad_setting_is_named_before_anything_is_tried(options, complaint):
    with pytest.raises(ValueError, match=complaint):
        gangline.join(**{"address": "127.0.0.1:1"} | options)


def test_the_limit_on_streams_is_the_engines():
    assert MOST_STREAMS == _native.MOST_STREAMS


def test_a_misspelt_setting_is_named():
    with pytest.raises(TypeError, match="no setting named world_size"):
        gangline.join(world_size=2)


def test_a_bad_variable_is_named():
    with pytest.raises(ValueError, match="GANGLINE_DEVICES"):
        resolve("a", {}, {"GANGLINE_DEVICES": "0,1"})


def test_addresses_and_ports_take_their_usual_forms():
    assert Server.parse("https://node-1/") == Server("node-1", 443, tls=True)
    for server in (Server("::1", 1, True, pinned=True), Server("a", 2, True, ca="/my #1.pem")):
        assert Server.parse(str(server)) == server
    assert split_address("node-1", "address") == ("node-1", 29470)
    assert split_address("[::1]:80", "address") == ("::1", 80)
    assert folder_of("file:///runs/a/") == "/runs/a"
    assert folder_of("file://runs/a") == f"{os.getcwd()}/runs/a"
    assert port_range("5000-5002") == port_range(range(5000, 5003)) == range(5000, 5003)
    assert port_range(5000) == port_range("5000") == range(5000, 5001)
