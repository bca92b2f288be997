"""When a round of an ordinary stage ends, on a clock that the test moves."""

from unittest.mock import Mock

import pytest

pytestmark = pytest.mark.slow  # it needs pyspark


@pytest.fixture
def round_is_over(monkeypatch):
    """Returns a function that tells a round of 2 tasks how things are at some second."""
    from gangline.spark import _slots

    clock, cluster = Mock(**{"monotonic.return_value": 0}), Mock()
    monkeypatch.setattr(_slots, "time", clock)
    slots, stopwatch = _slots.Slots(cluster, 2, 2, timeout=5), _slots.Stopwatch()

    def ask(second, *, came, count):
        clock.monotonic.return_value, cluster.count_slots.return_value = second, count
        return slots.round_is_over(2, came, stopwatch)

    return ask


def test_a_new_executor_gives_its_task_time_to_come(round_is_over):
    assert not round_is_over(0, came=1, count=1)
    assert not round_is_over(59, came=1, count=1)
    assert not round_is_over(59, came=1, count=2)
    assert round_is_over(65, came=1, count=2)


@pytest.mark.parametrize(("count", "over"), [(0, True), (1, False), (2, False), (None, False)])
def test_with_no_task_yet_only_a_cluster_without_executors_ends_the_wait(
    round_is_over, count, over
):
    assert not round_is_over(0, came=0, count=count)
    assert round_is_over(3600, came=0, count=count) == over
