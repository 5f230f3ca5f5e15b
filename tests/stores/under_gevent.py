"""Uses a store as gunicorn's gevent workers do. Arguments: a URL, and `early` or `late` patching.

With --preload the application is imported and its store opened first. Then each worker is forked,
and only then patched.
"""

import os
import signal
import sys
import warnings

from gevent import monkey

if sys.argv[2] == "early":
    monkey.patch_all()

import gevent

from tests.stores.commits import commit
from turnwheel import Query, open_store

store = open_store(sys.argv[1])
store.append(commit("parent", 0, b"0"))


def request(name):
    heard = []
    if getattr(store, "notifies", False):
        store.subscribe(name, heard.append)
        store.publish(name, b"hello")
        while not heard:
            gevent.sleep(0.005)
    for seq in range(3):
        store.append(commit(name, seq, b"x", token=name))
        assert not any(store.renew_many([(name, name, 60)]))
        gevent.sleep(0)
    assert store.read(name) == [b"x"] * 3


if os.fork() == 0:
    signal.alarm(50)  # a worker that hangs must not outlive the test
    with warnings.catch_warnings(action="ignore"):
        monkey.patch_all()
    gevent.joinall([gevent.spawn(request, f"run {n}") for n in range(30)], raise_error=True)
    store.close()
else:
    assert os.wait()[1] == 0
    print(len(store.list(Query())))
