from tests.soak import month


def test_a_conversation_lives_for_a_month(sqlite_url, tmp_path):
    figures = month.soak(sqlite_url, tmp_path, turns=100, kills=6)
    assert not month.problems(figures)
    assert (figures["days"], figures["sleeps"], figures["expiries"]) == (30, 20, 20)
    assert figures["compactions"] > 2 and figures["decisions replayed"] > 300
