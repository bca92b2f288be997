import codecs
import re
import shutil
from pathlib import Path

import pytest

from gangline.launch._job.file import read_job_file
from gangline.launch._job.model import LaunchError

EXAMPLE = Path(__file__).parents[3] / "examples" / "job"
GOOD = """\
# données de l'été
[roles."maître"]
command = ["sh", "-c", '''
echo café
true''']
env = { LIEU = "Zürich" }
resources = { cpu = 1, gpu = 0.5 }
"""


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('command = ["true"]\nreplica = 2', "roles.a.replica: unknown key; did you mean replicas?"),
        ('command = ["true"]\n[role.b]', "role: unknown key; did you mean roles?"),
        ('command = ["true"]\nreplicas = "2"', "roles.a.replicas: expected a whole number"),
        ('command = ["true"]\nreplicas = 1000000000', "roles.a.replicas: expected a whole number"),
        ('command = ["true"]\nrestart = "yes"', 'roles.a.restart: expected "never"'),
        ('command = ["true"]\nenv = { A = 1 }', "roles.a.env: expected a table of strings"),
        ('command = ["true"]\nenv = { "A=" = "" }', "roles.a.env: 'A='"),
        ('command = ["true"]\nresources = { gpu = 1.5 }', "roles.a.resources.gpu: an amount is"),
        ('command = ["true"]\nmax_restarts = 2', "roles.a.max_restarts: has no effect"),
        ('command = ["true"]\ndominant = true\nrestart = "always"', "roles.a.restart: a role that"),
        ('command = ["true"]\n[roles."../b"]', "roles: '../b' cannot be a name"),
        (
            'command = ["true"]\n[roles.b]\ncommand = ["true"]\ngroup = "A"',
            "roles.b.group: 'A' and",
        ),
        ('command = "python train.py"', "roles.a.command: expected a list of strings"),
        ('command = ["no-such-program"]', "roles.a.command: the program 'no-such-program' was not"),
        ('command = ["python", "absent.py"]', "roles.a.command: the script 'absent.py' was not"),
        ("replicas = 2", "roles.a.command: missing"),
        ("command = [", "this is not valid TOML"),
        ("#" * (1 << 20), "a job file may hold 1 MiB at most"),
    ],
    ids=lambda value: value[-24:],
)
def test_a_bad_file_is_refused_naming_the_file_and_the_key(write, text, message):
    path = write("job.toml", f"[roles.a]\n{text}")
    with pytest.raises(LaunchError, match=re.escape(f"{path}: {message}")):
        read_job_file(path)


@pytest.mark.parametrize("mark", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_gives_the_same_job_however_it_was_saved(tmp_path, mark, newline):
    path = tmp_path / "job.toml"
    path.write_bytes(mark + GOOD.replace("\n", newline).encode())
    role = read_job_file(path).roles["maître"]
    assert role.command == ["sh", "-c", "echo café\ntrue"]
    assert (role.env, role.resources) == ({"LIEU": "Zürich"}, {"cpu": 1, "gpu": 0.5})


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_another_encoding_is_named_as_the_cause(tmp_path, encoding):
    path = tmp_path / "job.toml"
    path.write_text(GOOD, encoding)
    with pytest.raises(LaunchError, match="save it as UTF-8"):
        read_job_file(path)


def test_nothing_starts_when_a_later_role_is_bad(launch, write):
    write("job.toml", '[roles.a]\ncommand = ["echo", "started"]\n[roles.b]\ncommand = ["absent"]')
    run = launch("--job job.toml").ends_with(2)
    assert run.out == ""
    assert run.err == "gangline: job.toml: roles.b.command: the program 'absent' was not found\n"


@pytest.mark.parametrize("status", [0, 5])
def test_the_chief_s_status_ends_workers_and_a_server_that_never_exit(
    launch, write, tmp_path, assert_gone, status
):
    write(
        "job.toml",
        f"""
        [roles.chief]
        command = ["sh", "-c", "until [ -e go ]; do sleep 0.02; done; exit {status}"]
        dominant = true
        [roles.worker]
        command = ["sh", "-c", "echo $TF_CONFIG; sleep 600"]
        replicas = 2
        [roles.ps]
        command = ["sh", "-c", "echo $TF_CONFIG; sleep 600"]
        restart = "always"
        """,
    )
    run = launch("--job job.toml")
    run.expect(r'^\[(worker|ps)-\d\] \{"cluster"', 3)
    processes = run.descendants()
    (tmp_path / "go").touch()
    run.ends_with(status)
    assert_gone(processes)


@pytest.mark.slow
def test_the_example_job_survives_its_worker_s_crash(launch, tmp_path):
    shutil.copytree(EXAMPLE, tmp_path, dirs_exist_ok=True)
    run = launch("--job job.toml").ends_with(0)
    assert "worker-1" in run.err and "restarting" in run.err
    assert "[chief-0] attempt 1: slope 3.00" in run.out
    assert run.out.count("[monitor-0] watching") == 1
