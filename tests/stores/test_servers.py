"""The PostgreSQL and Redis stores when connections, servers and URLs go wrong."""

import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from queue import SimpleQueue
from urllib.parse import quote

import psycopg
import pytest
import redis

from tests.stores.commits import commit, in_processes
from tests.stores.proxy import Proxy
from tests.support import kit
from tests.support.servers import Redis, free_port
from turnwheel import AgentError, ConfigError, Query, Signal, StoreError, open_store
from turnwheel.testing import StoreContract
from turnwheel_stores.encrypted import EncryptedStore
from turnwheel_stores.postgres import PostgresStore


@pytest.fixture(params=["postgres", "redis"])
def kind(request):
    return request.param


@pytest.fixture
def url(request, kind):
    return request.getfixturevalue(f"{kind}_url")


@pytest.fixture
def direct(url):
    with closing(open_store(url)) as store:
        store.append(commit("run", 0, b"0"))
        yield store


@pytest.fixture
def proxy(url):
    with Proxy(url) as proxy:
        yield proxy


@pytest.fixture
def store(direct, proxy):
    with closing(open_store(proxy.url)) as store:
        store.read("run")
        yield store


def wait_for(condition):
    deadline = time.monotonic() + 10
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return found


def test_a_connection_dropped_while_idle_goes_unnoticed(store, proxy):
    proxy.drop_connections()
    store.append(commit("run", 1, b"1"))
    proxy.drop_connections()
    assert store.read("run") == [b"0", b"1"]


def test_an_append_whose_reply_is_lost_happens_once(store, proxy, direct):
    for seq, release in enumerate([False, False, True]):
        row = b"row %d" % seq

        def committed(seq=seq):
            wait_for(lambda: [run.seq for run in direct.list(Query(id_prefix="new"))] == [seq])

        with proxy.dropping_reply_to(row, committed):
            assert not store.append(commit("new", seq, row, release=release))
    assert direct.read("new") == [b"row 0", b"row 1", b"row 2"]


def test_a_batch_whose_reply_is_lost_happens_once(store, proxy, direct):
    with proxy.dropping_reply_to(b"batched", lambda: wait_for(lambda: direct.read("run", 1))):
        outcomes = store.append_many([commit("run", 1, b"batched"), commit("new", 0, b"0")])
    assert outcomes == [(), ()]
    assert (direct.read("run"), direct.read("new")) == ([b"0", b"batched"], [b"0"])


def test_a_signal_whose_reply_is_lost_arrives_once(store, proxy, direct):
    def owner_handles_it():
        wait_for(lambda: direct.append(commit("run", 1)))
        direct.append(commit("run", 1, ack=1))

    with proxy.dropping_reply_to(b"a message", owner_handles_it):
        store.signal("run", b"a message")
    store.signal("run", b"a message")
    assert list(direct.append(commit("run", 1))) == [Signal(2, b"a message")]


def test_a_resent_delete_spares_a_new_run_of_that_id(store, proxy, direct):
    def id_is_reused():
        wait_for(lambda: not direct.list(Query()))
        direct.append(commit("run", 0, b"new", token="fresh"))

    with proxy.dropping_reply_to(b"delete", id_is_reused):
        store.delete("run")
    assert direct.read("run") == [b"new"]


def test_a_server_crash_under_a_writer_loses_and_repeats_nothing(request, kind, direct):
    rows, restarted = [b"0"], []

    def write():
        while not restarted:
            rows.append(b"%d" % len(rows))
            direct.append(commit("run", len(rows) - 1, rows[-1]))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(write)
        try:
            wait_for(lambda: len(rows) > 20)
            request.getfixturevalue(f"{kind}_server").restart()
        finally:
            restarted.append(True)
        writer.result()
    assert direct.read("run") == rows


def test_retries_end_with_the_cause(url, direct):
    with Proxy(url) as proxy:
        store = type(direct)(proxy.url, retry_seconds=0.05)
        store.read("run")
    with closing(store), pytest.raises(StoreError, match=r"out of reach for 0\.05 seconds: \w"):
        store.read("run")


def test_a_newer_format_is_refused(kind, url, direct):
    if kind == "postgres":
        with psycopg.connect(url) as connection:
            connection.execute("INSERT INTO turnwheel_formats VALUES (9)")
    else:
        with redis.Redis.from_url(url) as client:
            client.set("turnwheel:format", 9)
    with pytest.raises(StoreError, match="newer format 9"):
        open_store(url)


def test_no_error_shows_a_password(request, kind, url):
    server = request.getfixturevalue(f"{kind}_server")
    closed = url.replace(f":{server.port}/", f":{free_port()}/")
    passwords = ["hunter2", "a@hunter2", "hunter2/a", "hunter2#a", "hunter2?", "hunter2%zz"]
    urls = [url.replace(server.password, each) for each in [*passwords, "[hunter2]"]]
    urls += [closed, f"{closed}?password=hunter2", f"{url}?pasword=hunter2", f"{url}x"]
    for bad in urls:
        with pytest.raises(AgentError) as caught:
            open_store(bad)
        shown = "".join(traceback.format_exception(caught.value))
        assert "hunter2" not in shown
        assert server.password not in shown


def test_set_up_is_safe_behind_pgbouncer(pgbouncer_url):
    assert in_processes(6, lambda _: open_store(pgbouncer_url).close()) == [0] * 6


def test_batches_in_opposite_orders_do_not_deadlock(postgres_url):
    firsts = [commit(f"run {number}", 0, b"0") for number in range(20)]

    def send(commits):
        return [store.append_many(commits) for _ in range(10)]

    with (
        closing(PostgresStore(postgres_url, retry_seconds=0)) as store,
        ThreadPoolExecutor() as pool,
    ):
        assert list(pool.map(send, [firsts, firsts[::-1]])) == [[[()] * 20] * 10] * 2


def test_renewals_and_appends_in_opposite_orders_do_not_deadlock(postgres_url):
    firsts = [commit(f"run {number}", 0, b"0") for number in range(200)]
    leases = [(each.run_id, each.token, 60) for each in reversed(firsts)]
    with (
        closing(PostgresStore(postgres_url, retry_seconds=0)) as store,
        ThreadPoolExecutor(1) as pool,
    ):
        store.append_many(firsts)
        appends = pool.submit(lambda: [store.append_many(firsts) for _ in range(10)])
        while not appends.done():
            assert store.renew_many(leases) == [()] * 200
        assert appends.result() == [[()] * 200] * 10


def test_a_read_only_database_fails_at_once(postgres_url):
    open_store(postgres_url).close()
    read_only = f"{postgres_url}?options=-cdefault_transaction_read_only%3Don"
    with closing(open_store(read_only)) as store:
        assert store.list(Query()) == []
        with pytest.raises(StoreError, match=r"failed: .*read-only"):
            store.append(commit("run", 0, b"0"))


def test_commits_are_synced_even_where_the_default_is_not_to(postgres_url):
    open_store(postgres_url).close()
    with psycopg.connect(postgres_url, options="-csynchronous_commit=off") as connection:
        connection.execute("SELECT turnwheel_signal('run', 'nonce', '')")
        assert connection.execute("SHOW synchronous_commit").fetchone() == ("on",)


@pytest.mark.parametrize("scheme", ["postgresql+psycopg", "postgresql+asyncpg", "postgres"])
def test_a_sqlalchemy_url_opens(postgres_url, scheme):
    with closing(open_store(postgres_url.replace("postgresql", scheme, 1))) as store:
        assert store.list(Query()) == []


def test_renewals_pass_a_busy_pool(postgres_url):
    with (
        closing(PostgresStore(postgres_url, pool_size=1)) as store,
        ThreadPoolExecutor() as pool,
        psycopg.connect(postgres_url) as other,
    ):
        store.append_many([commit("stuck", 0, b"0"), commit("run", 0, b"0", token="mine")])
        other.execute("SELECT turnwheel_lock('stuck')")
        pool.submit(store.append, commit("stuck", 1, b"1"))
        wait_for(lambda: other.execute("SELECT 1 FROM pg_locks WHERE NOT granted").fetchall())
        assert pool.submit(store.renew_many, [("run", "mine", 60)]).result(10) == [()]


@pytest.fixture(scope="module")
def spare_redis(start_server):
    """A server whose settings a test may change."""
    return start_server(Redis())


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("appendonly", "no"),
        ("appendfsync", "everysec"),
        ("no-appendfsync-on-rewrite", "yes"),
        ("maxmemory-policy", "allkeys-lru"),
    ],
)
def test_a_redis_that_can_forget_is_refused(spare_redis, name, value):
    url = spare_redis.new_database()
    with redis.Redis.from_url(url) as client:
        before = client.config_get(name)[name]
        client.config_set(name, value)
        try:
            for refused in (url, f"{url}?accept_loss=false"):
                with pytest.raises(ConfigError, match=f"has `{name} {value}`.*accept_loss=true"):
                    open_store(refused)
            assert client.keys() == []
            open_store(f"{url}?socket_timeout=5&accept_loss=true").close()
        finally:
            client.config_set(name, before)


def test_a_redis_that_hides_its_settings_is_refused(spare_redis):
    url = spare_redis.new_database()
    with redis.Redis.from_url(url) as client:
        client.execute_command("ACL SETUSER managed on >word ~* &* +@all -config")
    url = url.replace(f":{spare_redis.password}@", "managed:word@")
    with pytest.raises(ConfigError, match="does not show its settings"):
        open_store(url)
    with closing(open_store(f"{url}?accept_loss=true")) as store:
        store.append(commit("run", 0, b"0"))


def test_redis_reconnects_after_a_failover():
    with Redis() as old, Redis() as new, redis.Redis.from_url(old.url()) as client:
        with redis.Redis.from_url(new.url()) as promoted:
            promoted.config_set("requirepass", old.password)
        with Proxy(old.url()) as name, closing(open_store(name.url)) as store:
            store.append(commit("before", 0, b"0"))
            client.replicaof(name.target[0], new.port)  # the old connection stays open
            name.target = name.target[0], new.port
            store.append(commit("after", 0, b"0"))
            assert store.read("after") == [b"0"]


def test_subscriptions_share_one_thread_and_outlast_a_lost_connection(store, proxy, direct):
    inbox, before = SimpleQueue(), set(threading.enumerate())
    store.subscribe("topic 0", lambda _: 1 / 0)
    for number in range(100):
        store.subscribe(f"topic {number}", inbox.put)
        direct.publish(f"topic {number}", b"%d" % number)
    assert [inbox.get(timeout=10) for _ in range(100)] == [b"%d" % n for n in range(100)]
    [thread] = (t for t in set(threading.enumerate()) - before if t.name == "turnwheel-listen")
    proxy.drop_connections()
    assert [inbox.get(timeout=10) for _ in range(100)] == [b""] * 100  # Each is told of the gap.
    direct.publish("topic 7", b"again")
    assert inbox.get(timeout=10) == b"again"
    store.close()
    assert not thread.is_alive()


def test_notifications_cross_a_fork_encrypted_and_stay_in_their_store(request, kind, direct):
    store, plain, sealed = EncryptedStore(direct, [bytes(32)]), SimpleQueue(), SimpleQueue()
    store.subscribe("topic", plain.put)
    direct.subscribe("topic", sealed.put)
    with closing(open_store(request.getfixturevalue(f"{kind}_server").new_database())) as other:
        other.publish("topic", b"from another store")
    direct.publish("topic", b"not sealed")

    def child(_):
        own = SimpleQueue()
        store.subscribe("topic", own.put)
        store.publish("topic", b"SECRET" * 10_000)
        assert own.get(timeout=10) == b"SECRET" * 10_000

    assert in_processes(1, child) == [0]
    assert plain.get(timeout=10) == b"SECRET" * 10_000
    assert sealed.get(timeout=10) == b"not sealed"
    assert b"SECRET" not in sealed.get(timeout=10)


def test_only_a_direct_connection_notifies(postgres_url, pgbouncer_url):
    with closing(open_store(postgres_url)) as direct, closing(open_store(pgbouncer_url)) as pooled:
        assert (direct.notifies, pooled.notifies) == (True, False)
        StoreContract().test_subscribers_get_what_is_published_to_their_topic(direct)


def test_behind_a_pooler_a_second_url_listens(postgres_server, postgres_url, pgbouncer_url):
    server = f"postgresql://127.0.0.1:{postgres_server.port}"
    for option in (server, quote(postgres_url, safe="")):
        with closing(open_store(f"{pgbouncer_url}?listen_url={option}&sslmode=disable")) as store:
            assert store.notifies
            StoreContract().test_subscribers_get_what_is_published_to_their_topic(store)
    for wrong in (pgbouncer_url, f"{server}/postgres"):
        with pytest.raises(ConfigError, match="listen_url must lead"):
            PostgresStore(pgbouncer_url, listen_url=wrong)
    malformed = f"{pgbouncer_url}?listen_url=postgresql://a:hunter2@b@127.0.0.1:1"
    with pytest.raises(ConfigError, match="percent-encode") as caught:
        open_store(malformed)
    assert "hunter2" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("rights", ["resetchannels", "&* -subscribe", "&* -publish"])
def test_a_redis_user_without_channels_polls_and_is_warned_once(spare_redis, rights, caplog):
    url = spare_redis.new_database()
    with redis.Redis.from_url(url) as admin:
        admin.execute_command(f"ACL SETUSER deaf reset on >word ~* +@all {rights}")
        url = url.replace(f":{spare_redis.password}@", "deaf:word@")
        with kit.make(["Done."], store=EncryptedStore(open_store(url), [bytes(32)])) as agent:
            store = agent.runs.store
            for _ in range(2):
                store.subscribe("topic", lambda _: None)
                store.publish("topic", b"lost")
            assert not store.notifies
            assert agent.run("Go.").output == "Done."
            connections = admin.info("stats")["total_connections_received"]
            time.sleep(0.5)
            assert admin.info("stats")["total_connections_received"] == connections
            store.close()
    assert ["polls" in record.message for record in caplog.records] == [True]


def test_postgres_leaves_connections_that_became_read_only(postgres_server, postgres_url):
    database = postgres_url.rpartition("/")[2]
    with kit.make(["Done."], store=postgres_url) as agent:
        postgres_server.execute(f"ALTER DATABASE {database} SET default_transaction_read_only = on")
        assert agent.runs.list() == []  # The connection that this opens stays read-only.
        postgres_server.execute(f"ALTER DATABASE {database} RESET ALL")
        assert agent.run("Go.").output == "Done."


def test_a_full_redis_can_be_pruned(redis_url):
    with kit.make(lambda _: "Done.", store=redis_url) as agent, redis.from_url(redis_url) as client:
        agent.run("Go.", run_id="old")
        client.config_set("maxmemory", 1)
        try:
            with pytest.raises(StoreError, match="maxmemory"):
                agent.run("Go.")
            assert agent.runs.prune(0) == ["old"]
        finally:
            client.config_set("maxmemory", 0)


def test_a_redis_url_that_decodes_replies_for_its_app_works(redis_url):
    with kit.make(["Prêt."], store=f"{redis_url}?decode_responses=True&encoding=ascii") as agent:
        assert agent.runs.get(agent.run("Go.", run_id="é")).output == "Prêt."
