"""The soak commands, at a size that suits every test run."""

from tests.soak import batch, kills


def test_a_few_dozen_random_kills(sqlite_url, tmp_path):
    figures = kills.soak(sqlite_url, tmp_path, kills=36)
    assert not kills.problems(figures)
    assert figures["runs"] > 1


def test_a_batch_outlives_a_kill_and_an_outage_in_bounded_memory(sqlite_url, tmp_path):
    figures = batch.soak(sqlite_url, tmp_path, runs=120)
    assert not batch.problems(figures)
    assert 0 < figures["completed before the kill"] < 120
    assert figures["failed in the outage"] and figures["most runs in memory"]
