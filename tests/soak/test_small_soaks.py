"""The soak commands, at a size that suits every test run."""

import pytest

from tests.soak import batch, kills, web

pytestmark = pytest.mark.slow


def test_a_few_dozen_random_kills(sqlite_url, tmp_path):
    figures = kills.soak(sqlite_url, tmp_path, kills=36)
    assert not kills.problems(figures)
    assert figures["runs"] > 1


def test_a_batch_outlives_a_kill_and_an_outage_in_bounded_memory(sqlite_url, tmp_path):
    figures = batch.soak(sqlite_url, tmp_path, runs=120)
    assert not batch.problems(figures)
    assert 0 < figures["completed before the kill"] < 120
    assert figures["failed in the outage"] and figures["most runs in memory"]


@pytest.mark.parametrize("server", web.SERVERS)
def test_a_web_process_outlives_dropped_streams_and_cancels(server, sqlite_url, tmp_path):
    figures = web.soak(server, sqlite_url, tmp_path, requests=30, rounds=1)
    assert not web.problems(figures)
    assert figures["completed"] and figures["failed"]
