"""At most one side of a partition goes on, when members meet in a folder."""

import signal
import time

import pytest

import gangline
from tests.support import partitions
from tests.support.folder_job import FolderJob, coordinators, enter_host, wait_until
from tests.support.gang import hear, tell

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("no_coordinator_is_left")]


@pytest.mark.usefixtures("net", "view")  # only to skip the test where these cannot be made
@pytest.mark.timeout(120)
def test_partitions_at_seeded_moments_never_leave_two_sides_that_commit():
    outcomes = partitions.run(range(6), parallel=6)
    assert {outcome.side for outcome in outcomes} == set(partitions.SIDES)
    assert [outcome for outcome in outcomes if outcome.problem] == []


def test_an_elastic_job_that_is_cut_off_whole_stops_before_another_takes_its_place(
    tmp_path, net, view
):
    path, fuse = view
    with FolderJob(tmp_path, size=2, min_size=1, liveness=1) as job:
        first = job.await_generation([job.add(net.hosts[0], path)])
        net.cut(net.hosts[0])
        fuse.send_signal(signal.SIGSTOP)
        try:
            second = job.await_generation([job.add(net.hosts[1])], after=first)
            wait_until("more steps", lambda: job.commits()[-1].at > second.at + 0.5)
            job.check_one_side()
        finally:
            fuse.send_signal(signal.SIGCONT)


def test_a_fixed_group_outlasts_a_hung_folder_until_another_machine_is_lost_too(
    gang, tmp_path, net, view
):
    path, fuse = view

    def member(host, folder):
        enter_host(host)
        with gangline.join(f"file://{folder}", group=host.name, size=1, liveness=1) as group:
            tell()
            while hear():
                group.barrier()
                tell()
            deadline = time.monotonic() + 10
            while time.monotonic() < deadline:
                group.barrier()

    here = gang.spawn(member, net.hosts[0], path)
    here.hear()
    assert coordinators(tmp_path)
    gang.spawn(member, net.hosts[1], tmp_path / "folder").hear()
    fuse.send_signal(signal.SIGSTOP)
    try:
        time.sleep(3)  # longer than the lease
        here.tell(True)
        here.hear()
        net.cut(net.hosts[0])
        here.tell(False)
        error = here.outcome()
    finally:
        fuse.send_signal(signal.SIGCONT)
    assert isinstance(error, gangline.GroupAborted) and error.reason == "coordinator"
    assert "another may be taking over" in str(error)
