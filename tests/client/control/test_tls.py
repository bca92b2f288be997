"""TLS to the coordinator and between members."""

import json
import os
import random
import socket
import ssl
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest

import gangline
from gangline import GroupAborted, JoinError
from gangline._control.routes import Untrusted
from gangline.launch import Coordinator
from gangline.launch._coordinator.status_client import fetch_status
from gangline_coord.protocol.tls import server_context
from tests.support.certificates import Authority
from tests.support.folder_job import coordinators
from tests.support.forwarder import DOWN, UP, Forwarder, flipping
from tests.support.gang import coordinator, hear, reserved_port, tell, verdict
from tests.support.marks import slow

TOKEN = "a-token-that-nobody-may-see"
MARKER = b"a marker, 16 B. "


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def secure(authority):
    """The settings with which to join a coordinator that speaks TLS."""
    flags = authority.flags("localhost", "127.0.0.1")
    with coordinator(*flags, env={"GANGLINE_TOKEN": TOKEN}) as server:
        yield {"address": server.address, "token": TOKEN, "tls_ca": authority.file}


def start_behind_forwarders(gang, stack, fn, edit=None, **settings):
    """Starts two members whose link passes one forwarder, and whose other connections another."""
    scheme = "https://" if "https" in settings["address"] else ""
    control = stack.enter_context(Forwarder(settings["address"]))
    port = stack.enter_context(reserved_port())
    data = stack.enter_context(Forwarder(port, *[edit] if edit else []))
    settings |= {"address": scheme + control.address, "group": gang.name(), "size": 2}

    def member(own):
        with gangline.join(**settings, **own, transport="tcp") as group:
            return fn(group)

    places = {"rank": 0}, {"rank": 1, "ports": port, "advertise": data.address}
    return [gang.spawn(member, own) for own in places], control, data


@pytest.mark.parametrize("encrypted", [True, False])
def test_neither_the_token_nor_a_value_nor_an_array_can_be_read_on_the_way(gang, secure, encrypted):
    def member(group):
        array = np.frombuffer(MARKER * 100_000, np.uint8).copy()
        assert group.broadcast(array).tobytes() == MARKER * 100_000
        (group.recv if group.rank else group.send)(array, 1 - group.rank)
        return group.exchange(MARKER)

    with ExitStack() as stack:
        settings = secure
        if not encrypted:  # the same search must then find all three
            server = stack.enter_context(coordinator(env={"GANGLINE_TOKEN": TOKEN}))
            settings = {"address": server.address, "token": TOKEN}
        members, control, data = start_behind_forwarders(gang, stack, member, **settings)
        assert [each.result() for each in members] == [[MARKER] * 2] * 2
    assert sum(len(flow.seen) for flow in data.flows) > 3_200_000
    found = control.has_seen(TOKEN.encode()), control.has_seen(MARKER), data.has_seen(MARKER)
    assert found == (not encrypted,) * 3


def flips(seed, count):
    """Offsets in the handshakes, in the first calls, and deep in a large array."""
    draw = random.Random(seed)
    return [
        (draw.choice([UP, DOWN]), draw.randrange(*bounds))
        for _ in range(count)
        for bounds in ((20, 56), (70, 120), (700, 2000), (2000, 1_000_000))
    ]


@pytest.mark.parametrize(("direction", "offset"), [*flips(0, 1), *slow(*flips(1, 5))])
def test_a_flipped_byte_ends_the_generation_and_gives_no_wrong_sum(gang, secure, direction, offset):
    def member(group):
        for length in [3] * 30 + [300_000] * 3:
            total = group.all_reduce(np.arange(length) + group.rank)
            assert (total == 2 * np.arange(length) + 1).all()

    with ExitStack() as stack:
        edit = flipping(direction, offset)
        members, *_ = start_behind_forwarders(gang, stack, member, edit, liveness=1, **secure)
        errors = [each.outcome() for each in members]
    assert [getattr(error, "reason", error) for error in errors] == ["link"] * 2


def test_every_kind_of_call_works_over_encrypted_links_and_beside_shared_memory(gang, secure):
    def member(group):
        n, rank = group.size, group.rank
        for length in (1, 5000, 700_001):
            x = np.arange(length) + rank
            assert (group.all_reduce(x.copy()) == n * np.arange(length) + 3).all()
            assert (group.all_gather(x).reshape(n, -1)[:, 0] == range(n)).all()
            assert [part[-1] for part in group.all_to_all([x] * n)] == [
                *range(length - 1, length + 2)
            ]
            got = np.empty_like(x)
            group.sendrecv(x, (rank + 1) % n, got, (rank - 1) % n)
            assert (got == np.arange(length) + (rank - 1) % n).all()
        group.barrier()
        group.abort()
        return group.rejoin().all_reduce(1)

    assert gang(3, member, hosts="aab", **secure) == [3] * 3


def test_a_large_exchange_is_not_encrypted_whole_for_every_member_at_once(gang, authority):
    def member(group):
        return [value[-1] for value in group.exchange(bytes([group.rank]) * (4 << 20))]

    def peak(process):
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) << 10

    with coordinator(*authority.flags("127.0.0.1")) as server:
        before = peak(server)
        assert gang(8, member, address=server.address, tls_ca=authority.file) == [[*range(8)]] * 8
        assert peak(server) - before < 6 * (8 * 4 << 20)  # a copy for each would make 8 more


def test_a_link_changes_its_key_and_goes_on(gang, secure):
    def member(group):
        return sum(group.all_reduce(step) for step in range(17_000))

    assert gang(2, member, transport="tcp", **secure) == [17_000 * 16_999] * 2


def test_a_killed_member_is_named_at_once_and_the_others_leave_nothing_open(gang, secure):
    def member(rank, name):
        before = os.listdir("/proc/self/fd")
        with gangline.join(**secure, group=name, rank=rank, size=2, liveness=600) as group:
            tell()
            error = group.failure(timeout=50)
        assert os.listdir("/proc/self/fd") == before
        raise error

    name = gang.name()
    survivor, victim = (gang.spawn(member, rank, name) for rank in range(2))
    survivor.hear(), victim.hear()
    victim.stop()
    verdict([survivor], "died", 1)


WRONG = {
    "authority": "not from an authority of .*authority.pem",
    "system": "not from an authority of this system",
    "expired": "certificate has expired. Renew",
    "name": "not valid for '127.0.0.1'. Give the address",
    "plain client": r"speaks TLS; write the address as https://127.0.0.1:\d+",
    "plain server": "does not speak TLS",
    "token": "not the one that goes with this token",
}


@pytest.mark.parametrize("wrong", WRONG)
def test_a_failure_of_tls_is_named_without_waiting(authority, secure, gang, tmp_path, wrong):
    address, token, ca = secure["address"], TOKEN, authority.file
    flags = {
        "authority": lambda: Authority(tmp_path, "other").flags("127.0.0.1"),
        "expired": lambda: authority.flags("127.0.0.1", days=-1),
        "name": lambda: authority.flags("elsewhere.test"),
    }
    with ExitStack() as stack:
        if wrong in flags:
            address = stack.enter_context(coordinator(*flags[wrong]())).address
        elif wrong == "token":
            address, ca = stack.enter_context(Coordinator(tls=True)).address, None
        elif wrong == "plain server":
            address = f"https://{gang.address}"
        else:
            address, ca = address if wrong == "system" else address.removeprefix("https://"), None
        with pytest.raises(JoinError, match=WRONG[wrong]):
            gangline.join(address, token=token, tls_ca=ca, size=1, join_timeout=3600)
        with pytest.raises(Untrusted, match=WRONG[wrong]):
            fetch_status(f"{address}#ca={ca}" if ca else address, token, timeout=30)


def test_tls_that_is_asked_for_never_gives_way_to_the_clear(gang, authority, tmp_path, monkeypatch):
    for settings in ({"tls": True}, {"tls_ca": authority.file}):
        with pytest.raises(ValueError, match=f"in the clear; write https://{gang.address}"):
            gangline.join(gang.address, size=1, **settings)
    with gangline.join(f"file://{tmp_path}", size=1), pytest.raises(JoinError, match="same `tls`"):
        gangline.join(f"file://{tmp_path}", group="other", size=1, tls=True)
    monkeypatch.setenv("GANGLINE_TLS", "1")
    with pytest.raises(ValueError, match="in the clear"):
        gangline.join(gang.address, size=1)
    status, output = command("status", "--address", gang.address)
    assert status == 2 and "TLS is asked for" in output
    with gangline.join() as alone:
        assert alone.size == 1


def test_the_heartbeat_connection_trusts_only_the_certificate_that_was_verified(secure, tmp_path):
    impostor = Authority(tmp_path, "other").flags("127.0.0.1")
    with coordinator(*impostor) as other, Forwarder(secure["address"]) as forwarder:

        def divert(flow, data):
            forwarder.target = int(other.address.rpartition(":")[2])
            return data

        forwarder.edit = divert
        with pytest.raises(JoinError):
            settings = secure | {"address": f"https://{forwarder.address}"}
            gangline.join(**settings, size=1, join_timeout=1)
        assert forwarder.flows[2].seen
        assert_nothing_but_a_handshake(forwarder.flows[2].seen)


def assert_nothing_but_a_handshake(stream):
    """A request is a record of application data that is longer than a handshake's last one."""
    while stream:
        size = int.from_bytes(stream[3:5])
        assert stream[0] != 23 or size < 100
        stream = stream[5 + size :]


def test_files_that_cannot_be_used_are_named(authority, secure, tmp_path):
    cert, key = authority.issue("localhost")
    for ca, words in ((tmp_path / "missing", "cannot read tls_ca"), (key, "file of PEM cert")):
        with pytest.raises(JoinError, match=words):
            gangline.join(**secure | {"tls_ca": ca}, size=1)
    locked = tmp_path / "locked.key"
    command = ["openssl", "pkey", "-in", key, "-aes128", "-passout", "pass:word", "-out", locked]
    subprocess.run(command, check=True)
    weak = tmp_path / "weak.pem"
    command = ["openssl", "req", "-x509", "-nodes", "-newkey", "rsa:1024", "-subj", "/CN=weak"]
    subprocess.run([*command, "-out", weak, "-keyout", tmp_path / "weak.key"], check=True)
    for files, words in {
        (weak, tmp_path / "weak.key"): "too weak",
        (cert, tmp_path / "missing"): "cannot read .*No such file",
        (cert, None): "must have a certificate and its key",
        (cert, authority.issue("localhost")[1]): "does not have the key of",
        (cert, locked): "has a password",
    }.items():
        with pytest.raises(ValueError, match=words):
            server_context(*files)


def test_an_empty_certificate_flag_does_not_mean_the_clear():
    status, output = command("serve", "--port", 0, "--tls-cert", "", "--tls-key", "")
    assert status == 1 and "--tls-cert is empty" in output


def test_an_intermediate_authority_can_be_trusted_or_sent(authority, tmp_path):
    intermediate = Authority(tmp_path, "intermediate", authority)
    with coordinator(*intermediate.flags("127.0.0.1")) as server:
        gangline.join(server.address, size=1, tls_ca=intermediate.file).close()
        with pytest.raises(JoinError, match="must send any intermediate"):
            gangline.join(server.address, size=1, tls_ca=authority.file)
    cert, key = intermediate.issue("127.0.0.1")
    cert.write_bytes(cert.read_bytes() + intermediate.file.read_bytes())
    with coordinator("--tls-cert", cert, "--tls-key", key) as server:
        gangline.join(server.address, size=1, tls_ca=authority.file).close()


def test_a_name_may_end_with_a_dot(secure, monkeypatch):
    resolve = socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda _, *a, **k: resolve("127.0.0.1", *a, **k))
    address = secure["address"].replace("127.0.0.1", "localhost.")
    with gangline.join(**secure | {"address": address}, group="dot", size=1):
        status = fetch_status(f"{address}#ca={secure['tls_ca']}", TOKEN, "dot", timeout=30)
    assert [group.name for group in status.groups] == ["dot"]


def test_a_relative_authority_outlasts_a_change_of_folder(secure, tmp_path, monkeypatch):
    monkeypatch.chdir(secure["tls_ca"].parent)
    monkeypatch.setenv("GANGLINE_TLS_CA", secure["tls_ca"].name)
    monkeypatch.setenv("GANGLINE_TOKEN", TOKEN)
    (script := tmp_path / "job.py").write_text("import os; os.chdir('/')" + SCRIPT)
    status, output = command("run", "-n", 1, "--address", secure["address"], script)
    assert (status, output.count("https:// 1")) == (0, 1), output
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GANGLINE_TLS_CA", os.path.relpath(secure["tls_ca"]))
    address = gangline._control.settings.resolve(secure["address"], {"size": 1}).address
    assert address == f"{secure['address']}#ca={secure['tls_ca']}"


@pytest.mark.slow
@pytest.mark.parametrize(("timeout", "ending"), [(30, ""), (1, "has not answered for 1 s")])
def test_a_launcher_takes_a_later_failure_of_tls_for_silence(secure, tmp_path, timeout, ending):
    (ca := tmp_path / "ca.pem").write_bytes(secure["tls_ca"].read_bytes())
    (script := tmp_path / "job.py").write_text(f"""if True:
        import gangline, os, time
        with gangline.join():
            time.sleep(2)  # for several of the launcher's polls
            os.rename("{ca}", "{ca}.old")
            time.sleep(4)
            os.rename("{ca}.old", "{ca}")
        """)
    flags = "--address", secure["address"], "--tls-ca", ca, "--coordinator-timeout", timeout
    status, output = command("run", "-n", 1, *flags, script, GANGLINE_TOKEN=TOKEN)
    assert status == bool(ending), output
    assert not ending or f"{ending} (cannot read tls_ca" in output


def test_a_redirect_to_tls_is_named(secure):
    class Redirect(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(301)
            self.send_header("Location", secure["address"] + self.path)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Redirect) as proxy, ThreadPoolExecutor() as threads:
        threads.submit(proxy.handle_request)
        with pytest.raises(JoinError, match=f"redirects to {secure['address']}; give that"):
            gangline.join(f"127.0.0.1:{proxy.server_port}", token=TOKEN, size=1)


def test_files_from_windows_work(authority, tmp_path):
    def from_windows(*files):
        text = b"".join(file.read_bytes() for file in files).replace(b"\n", b"\r\n")
        (path := tmp_path / f"my {files[0].name}").write_bytes(b"\xef\xbb\xbf" + text)
        return path

    with (
        coordinator("--tls-cert", from_windows(*authority.issue("127.0.0.1"))) as server,
        gangline.join(server.address, size=1, tls_ca=from_windows(authority.file)) as group,
    ):
        assert group.size == 1


def command(*words, **env):
    done = subprocess.run(
        [sys.executable, "-m", "gangline", *map(str, words)],
        env=os.environ | env,
        capture_output=True,
        text=True,
        timeout=50,
    )
    return done.returncode, done.stdout + done.stderr


SCRIPT = """
import gangline, os
with gangline.join() as group:
    print(os.environ["GANGLINE_ADDRESS"][:8], group.all_reduce(1))
"""


def test_the_launcher_the_status_command_and_the_page_take_an_authority(gang, secure, tmp_path):
    (script := tmp_path / "job.py").write_text(SCRIPT)
    address = secure["address"].replace("127.0.0.1", "localhost")
    flags = "--address", address, "--tls-ca", secure["tls_ca"]
    status, output = command("run", "-n", 2, *flags, "--group", "g", script, GANGLINE_TOKEN=TOKEN)
    assert (status, output.count("https:// 2")) == (0, 2), output
    status, output = command("status", *flags, "--page", GANGLINE_TOKEN=TOKEN)
    assert (status, output) == (0, f"{address}/#token={TOKEN}\n")
    request = urllib.request.Request(address, headers={"Authorization": f"Bearer {TOKEN}"})
    trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    trusting.load_verify_locations(secure["tls_ca"])
    https = urllib.request.HTTPSHandler(context=trusting)
    with urllib.request.build_opener(urllib.request.ProxyHandler({}), https).open(request) as page:
        assert b"<title>" in page.read()

    # A member says how it reaches its coordinator, so that the command needs no flag.
    [member] = gang.start(1, lambda group: (tell(), hear()), **secure | {"group": "found"})
    member.hear()
    status, output = command("status", "--json", "--group", "found")
    assert status == 0 and [each["name"] for each in json.loads(output)["groups"]] == ["found"]


def test_the_status_command_knows_a_local_jobs_certificate_by_its_host_and_port():
    with (
        Coordinator(tls=True) as own,
        gangline.join(own.address, token=own.token, group="local", size=1),
    ):
        url = own.address.removesuffix("#pinned")
        for address in (url, url.removeprefix("https://")):
            status, output = command("status", "--json", "--address", address)
            assert status == 0 and json.loads(output)["groups"][0]["name"] == "local", output
    status, output = command("status", "--tls-ca", "authority.pem")
    assert status == 2 and "--tls-ca is for an https:// --address" in output


@pytest.mark.parametrize("where", ["embedded", *slow("folder", "first machine")])
def test_a_launcher_makes_its_own_certificate(tmp_path, no_coordinator_is_left, where):
    check = "; assert group._session._connection.tls"
    (script := tmp_path / "job.py").write_text(SCRIPT.rstrip() + check)
    with reserved_port() as port, ThreadPoolExecutor() as threads:
        launchers = {
            "embedded": [("-n", 2)],
            "folder": [("-n", 2, "--address", f"file://{tmp_path}")],
            "first machine": [("--nnodes", 2, "--rdzv-endpoint", f"127.0.0.1:{port}")] * 2,
        }[where]

        def launch(flags, token=TOKEN):
            return command("run", "--tls", *flags, script, GANGLINE_TOKEN=token)

        statuses, outputs = zip(*threads.map(launch, launchers), strict=True)
        assert (set(statuses), "".join(outputs).count(" 2\n")) == ({0}, 2), outputs
        if len(launchers) == 2:
            status, output = launch(launchers[0], "short")
            assert status == 2 and "20 or more random characters" in output


@pytest.mark.parametrize("tls", [True, False])
def test_a_function_is_encrypted_as_its_argument_says_whatever_the_variable(monkeypatch, tls):
    def member(group):
        return group._session._connection.tls, group.all_reduce(1)

    monkeypatch.setenv("GANGLINE_TLS", str(int(not tls)))
    assert gangline.run(member, 2, tls=tls) == [(tls, 2)] * 2


def test_a_folders_next_coordinator_is_encrypted_too(gang, tmp_path, no_coordinator_is_left):
    def member(group):
        tell()
        with pytest.raises(GroupAborted):
            while True:
                group.all_reduce(1)
        group = group.rejoin()
        return group._session._connection.tls, group.all_reduce(1)

    members = gang.start(2, member, address=f"file://{tmp_path}", tls=True, transport="tcp")
    for each in members:
        each.hear()
    for process in coordinators(tmp_path):
        process.kill()
    assert [each.result() for each in members] == [(True, 2)] * 2
