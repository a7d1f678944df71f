from itertools import count

import pytest

from vlmfarm_workers.stalls import StallWatch


def seconds_to_a_stall(watch):
    return next(look for look in count(1) if watch.look()) * watch.interval


@pytest.mark.parametrize(("expected_seconds", "limit"), [(60, 3600), (5000, 20_000)])
def test_an_engine_that_spins_is_given_time_by_its_estimate(expected_seconds, limit):
    watch = StallWatch(count().__next__, 300, expected_seconds)
    for _ in range(100):
        assert watch.look() is None
    watch.heard_progress()
    assert seconds_to_a_stall(watch) == pytest.approx(limit, abs=30)


def test_an_idle_engine_is_not():
    assert seconds_to_a_stall(StallWatch(lambda: 0, 300, 5000)) == pytest.approx(300, abs=30)
