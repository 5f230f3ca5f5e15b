"""The Celery bridge, on a real prefork worker and a Redis broker."""

from functools import partial

import pytest
from celery import Celery

from tests.celery.site import Site
from tests.guarantees.crashes import KILLED, Mortal, in_process, wait_for
from tests.guarantees.desk import audit, decide, desk, faults
from tests.support import kit
from tests.support.servers import Redis
from turnwheel import ConfigError, open_runs
from turnwheel.integrations.celery import enqueue, register_agents


def until(site, run_id, status):
    wait_for(lambda: site.runs.get(run_id).run.status == status)
    return site.runs.get(run_id)


def test_one_worker_drives_submitted_and_answered_runs_once(postgres_url, redis_url, tmp_path):
    with Site(postgres_url, redis_url, tmp_path) as site, open_runs(postgres_url) as elsewhere:
        elsewhere.on_due.append(partial(enqueue, site.app))
        site.runs.delete(site.agent.submit("Help.", run_id="deleted"))
        for run_id in ("a", "a", "b", "a"):
            site.agent.submit("Help.", run_id=run_id)
        with site.worker(processes=1):  # with no beat, so only the messages drive them
            paused = [until(site, id, "paused") for id in "ab"]  # a pause holds no worker
            for runs, result in zip((site.runs, elsewhere), paused, strict=True):
                runs.answer(result, **decide(site.ledger, result))
            assert [until(site, id, "completed").output for id in "ab"] == ["Done."] * 2
        assert set(site.ledger.effects("a").values()) == {1}
        assert site.ledger.run_ids() == ["a", "b"]
        assert "Traceback" not in site.log()


def test_the_sweep_finds_abandoned_runs_and_those_a_broker_outage_missed(
    sqlite_url, start_server, tmp_path, caplog
):
    broker = start_server(Redis())
    with Site(sqlite_url, broker.url(), tmp_path, sweep_seconds=0.2) as site:
        doomed = desk(Mortal(site.runs.store, 1), site.ledger)
        assert in_process(lambda: doomed.run("Help.", run_id="abandoned")) == KILLED
        site.app.conf.broker_transport_options = {"max_retries": 0}
        broker.stop()
        assert site.agent.submit("Help.", run_id="missed").run.status == "running"
        assert "'missed' is saved" in caplog.text
        assert broker.password not in caplog.text
        broker.start()
        with site.worker(processes=2, beat=True):
            for run_id in ("abandoned", "missed"):
                paused = until(site, run_id, "paused")
                site.runs.answer(paused, **decide(site.ledger, paused))
                until(site, run_id, "completed")
        figures = audit(site.runs, site.ledger, ["abandoned", "missed"])
        assert (faults(figures), figures["effects"]) == ({}, 12)


def queued(app):
    """Take every message off the broker, as the arguments of its task."""
    with app.connection() as broker, broker.SimpleQueue("celery", no_ack=True) as queue:
        return [queue.get_nowait().payload[0] for _ in range(queue.qsize())]


def test_sweeps_add_one_message_each_to_a_backlog_and_wake_timers():
    app, now = Celery(broker="memory://", set_as_current=False), [1_800_000_000_000]
    agent = kit.make(lambda _: "Done.", setup={"clock": lambda: now[0]})
    agent.run("Hi", run_id="broken", deps="its own")
    agent.runs.send("broken", "No worker has these deps.")
    for _ in range(100):
        agent.submit("Help.")
    register_agents(app, agent)
    agent.submit("Later.", start_at=60)
    sweep, drive = (app.tasks[f"turnwheel.{task}.support"] for task in ("sweep", "drive"))

    def work_off(sweeps):
        for _ in range(sweeps):
            sweep()
        sent = 0
        while messages := queued(app):
            sent += len(messages)
            for arguments in messages:
                drive.apply(arguments)
        return sent, len(agent.runs.list(status="completed"))

    sent, completed = work_off(sweeps=20)
    assert completed == 100 and sent <= 100 + 2 * 20
    agent.runs.delete("broken")
    assert work_off(sweeps=20) == (0, 100)
    now[0] += 60_000
    assert work_off(sweeps=1) == (1, 101)


def test_a_soft_time_limit_in_a_tool_is_an_unknown_outcome(sqlite_url, redis_url, tmp_path):
    with Site(sqlite_url, redis_url, tmp_path, seconds=30, parallel=1) as site:
        site.agent.submit("Help.", run_id="slow")
        with site.worker(processes=1, options=["--soft-time-limit=1"]):
            history = partial(site.runs.history, "slow")
            wait_for(lambda: "lose_call" in [each.trigger for each in history()])
        assert not kit.results(site.runs.get("slow"))


def test_each_agent_has_its_own_tasks_on_one_app_only():
    app, other = (Celery(broker="memory://", set_as_current=False) for _ in range(2))
    register_agents(app, kit.make([], id="a"), kit.make([], id="b"), sweep_seconds=5)
    names = {f"turnwheel.{task}.{id}" for task in ("drive", "sweep") for id in "ab"}
    assert names <= app.tasks.keys()
    assert not names & other.tasks.keys()
    schedule = {entry["task"]: entry["schedule"] for entry in app.conf.beat_schedule.values()}
    assert schedule == {"turnwheel.sweep.a": 5, "turnwheel.sweep.b": 5}


def test_mistakes_are_named():
    app, agent = Celery(broker="memory://", set_as_current=False), kit.make([])
    for agents in ([], [agent, agent], [agent.definition], [[agent]]):
        with pytest.raises(ConfigError, match="agents from create_agent"):
            register_agents(app, *agents)
    with pytest.raises(ConfigError, match="sweep_seconds"):
        register_agents(app, agent, sweep_seconds=0)
    assert agent.runs.on_due == []


def test_a_failed_task_logs_no_password(caplog):
    def connect(run):
        raise OSError("No connection to postgresql://app:hunter2pw@db/shop")

    app = Celery(broker="memory://", set_as_current=False)
    agent = kit.make([], setup={"deps": connect})
    agent.submit("Help.", run_id="r")
    register_agents(app, agent)
    assert app.tasks["turnwheel.drive.support"].apply(["r"]).failed()
    assert "No connection" in caplog.text and "hunter2pw" not in caplog.text
