import collections
import subprocess
import sys

from gangline.launch._process.output import LineSplitter


def test_lines_are_whole_however_the_bytes_arrive():
    lines = LineSplitter()
    data = "héllo\r\n\nwörld\n".encode() + b"\xff\n"
    got = [line for byte in data for line in lines.feed(bytes([byte]))]
    assert got == ["héllo", "", "wörld", "\ufffd"]


def test_a_progress_bar_shows_its_latest_state_and_moves_no_cursor():
    lines = LineSplitter()
    assert lines.feed(b"\r10%\r20%\x1b[A\r\x1b[32m30%\x1b[0m") == []
    assert lines.flush() == ["\x1b[32m30%\x1b[0m"]
    assert lines.feed(b"\r90%\r100%\ndone\n") == ["100%", "done"]


def test_a_line_without_end_comes_in_bounded_pieces():
    lines = LineSplitter()
    pieces = [line for _ in range(64) for line in lines.feed(b"x" * 65536)] + lines.flush()
    assert sum(map(len, pieces)) == 4 << 20
    assert max(map(len, pieces)) < 2 << 20


def test_a_flood_and_a_progress_bar_neither_block_nor_garble_the_others(launch, write, tmp_path):
    write(
        "task.py",
        """
        import os, sys, time
        rank = os.environ["RANK"]
        if rank == "2":
            while not os.path.exists("go"):
                sys.stdout.write("\\rbar ###")
                time.sleep(0.01)
        else:
            for _ in range(2000):
                os.write(1, rank.encode() * 2500)
                os.write(1, rank.encode() * 2500 + b"\\n")
        """,
    )
    run = launch("-n 3", "task.py")
    run.expect(r"^\[2\] bar ###$")
    (tmp_path / "go").touch()
    counts = collections.Counter(run.ends_with(0).out.splitlines())
    del counts["[2] bar ###"]
    # A task that is kept off the cores in mid-line for a second has that line shown in two parts.
    assert all(set(line[4:]) == {line[1]} and len(line) in (2504, 5004) for line in counts)
    assert sum((len(line) - 4) * count for line, count in counts.items()) == 2 * 2000 * 5000


def test_the_filter_hides_ranks_but_the_logs_and_the_first_cause_keep_them(launch, tmp_path):
    script = 'echo "out $RANK"; [ $RANK = 0 ] && exec touch seen; '
    script += "until [ -e seen ]; do sleep 0.02; done; echo boom >&2; exit 4"
    run = launch("-n 2 --show 0 --log-dir logs/a", "sh", "-c", script).ends_with(4)
    assert run.out == "[0] out 0\n"
    assert run.err == "gangline: the job failed; first cause: rank 1 exited with status 4\n  boom\n"
    assert (tmp_path / "logs/a/0.log").read_text() == "out 0\n"
    assert sorted((tmp_path / "logs/a/1.log").read_text().splitlines()) == ["boom", "out 1"]


def test_text_that_the_console_cannot_encode_is_not_dropped(launch, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    assert launch("", "echo", "café").ends_with(0).out == "[0] caf?\n"


def test_a_reader_that_goes_away_does_not_stop_the_job(tmp_path):
    command = [sys.executable, "-m", "gangline", "run", "sh", "-c", "seq 200000; touch done"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=tmp_path) as launcher:
        assert launcher.stdout.readline() == b"[0] 1\n"
        launcher.stdout.close()
        assert launcher.wait() == 0
    assert (tmp_path / "done").exists()
