"""A new process that opens a contender, does one run and exits."""

import json
import os
import sys

from tests.bench.contenders import open_contender

if __name__ == "__main__":
    job, run_id = sys.argv[1:]
    contender = open_contender(json.loads(job))
    contender.check(contender.run(run_id))
    os._exit(0)  # shutting down is not part of the work
