"""The shop as real web and worker processes."""

import os
import subprocess
import sys
import time
from pathlib import Path

import httpx

from tests.support.servers import HOST, free_port

ROOT = Path(__file__).parents[2]


class Process:
    def __init__(self, store, effects, lease_seconds=30, page=""):
        settings = {"SHOP_EFFECTS": str(effects), "SHOP_LEASE_SECONDS": str(lease_seconds)}
        self.env = {**os.environ, "TURNWHEEL_STORE": store, "SHOP_PAGE": str(page), **settings}

    def start(self):
        self.process = subprocess.Popen(
            [sys.executable, "-m", *self.command], env=self.env, cwd=ROOT
        )
        return self

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()


class Worker(Process):
    command = ("turnwheel", "worker", "tests.web.shop:agent")


class Web(Process):
    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.port = port = free_port()
        self.url = f"http://{HOST}:{port}/api"
        self.command = f"uvicorn --factory tests.web.shop:create_app --port {port}".split()
        self.command += ["--log-level", "warning"]

    def ready(self):
        """Wait for the first answer, which also starts the app's own worker."""
        while self.process.poll() is None:
            try:
                httpx.get(f"{self.url}/chat/none")
                return self
            except httpx.TransportError:
                time.sleep(0.05)
        raise RuntimeError("The web process did not start.")
