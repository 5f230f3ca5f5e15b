"""A contender's process. It sets up, says so, and then takes one sample for each line it reads."""

import json
import os
import sys
from pkgutil import resolve_name


def serve(job):
    replies, sys.stdout = sys.stdout, sys.stderr
    sample = resolve_name(f"tests.bench.measures.{job['measure']}")(job)
    print(json.dumps("ready"), file=replies, flush=True)
    for _ in sys.stdin:
        print(json.dumps(sample()), file=replies, flush=True)


if __name__ == "__main__":
    try:
        serve(json.loads(sys.argv[1]))
    except BaseException:
        sys.excepthook(*sys.exc_info())
    os._exit(0)  # some peers leave threads that would keep the process alive
