"""A new process that opens a contender, does one thing and exits."""

import json
import os
import sys

from tests.bench.contenders import open_contender

if __name__ == "__main__":
    job, action, run_id = sys.argv[1:]
    contender = open_contender(json.loads(job))
    outcome = getattr(contender, action)(run_id)
    if action != "pause":
        contender.check(outcome)
    os._exit(0)  # shutting down is not part of the work
