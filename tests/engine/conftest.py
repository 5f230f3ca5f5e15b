import pytest

from tests.support import kit


@pytest.fixture(params=["sync", "async"])
def make(request):
    """`kit.make`, once for each driver. Afterwards every run must be readable."""
    agents = []

    def build(*args, **options):
        agents.append(kit.make(*args, **options))
        return agents[-1] if request.param == "sync" else kit.through_async(agents[-1])

    yield build
    for agent in agents:
        for summary in agent.runs.list():
            assert agent.runs.get(summary.id).run.status == summary.status
    for agent in agents:
        agent.close()
