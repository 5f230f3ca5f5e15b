"""A loopback proxy that loses connections at chosen moments."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

from tests.support.servers import HOST


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, url):
        super().__init__((HOST, 0), _Relay)
        self.target = (HOST, urlsplit(url).port)
        self.url = url.replace(f":{self.target[1]}/", f":{self.server_address[1]}/")
        self.clients = set()
        self.trap = None
        self.replies_dropped = 0

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
        self.drop_connections()

    def drop_connections(self):
        for client in list(self.clients):
            with suppress(OSError):
                client.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def dropping_reply_to(self, marker, meanwhile):
        """Let the request that holds `marker` through, call `meanwhile`, and hang up on it."""
        self.trap, before = (marker, meanwhile), self.replies_dropped
        yield
        assert self.replies_dropped == before + 1


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client, sprung = self.server, self.request, None
        proxy.clients.add(client)
        with suppress(OSError), socket.create_connection(proxy.target) as server:
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
            while True:
                source = select.select([client, server], [], [])[0][0]
                if not (data := source.recv(1 << 16)):
                    return
                if source is server and sprung:
                    sprung()
                    proxy.replies_dropped += 1
                    return
                if source is client and proxy.trap and proxy.trap[0] in data:
                    sprung, proxy.trap = proxy.trap[1], None
                (server if source is client else client).sendall(data)

    def finish(self):
        self.server.clients.discard(self.request)
