"""A loopback HTTP server that does, for each request, whatever a test has queued."""

import json
import socket
import struct
import threading
from collections import deque
from contextlib import suppress
from typing import NamedTuple

KEY = "sk-test-0123456789"
SSE = "text/event-stream"


class Received(NamedTuple):
    path: str
    headers: dict
    body: dict
    connection: int


def head(status=200, media="application/json", **headers):
    lines = [f"{name.replace('_', '-')}: {value}" for name, value in headers.items()]
    return "\r\n".join([f"HTTP/1.1 {status} X", f"content-type: {media}", *lines, "", ""]).encode()


def chunk(data):
    return b"%x\r\n%s\r\n" % (len(data), data)


def respond(body, status=200, media="application/json", **headers):
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    return lambda sock, _: sock.sendall(
        head(status, media, content_length=len(data), **headers) + data
    )


def stream(data, then=lambda sock, _: sock.sendall(chunk(b""))):
    """A chunked event stream. `then` ends it, by default properly."""

    def act(sock, request):
        sock.sendall(head(media=SSE, transfer_encoding="chunked") + (data and chunk(data)))
        then(sock, request)

    return act


def hang_up(sock, _):
    sock.shutdown(socket.SHUT_RDWR)


def reset(sock, _):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    raise ConnectionResetError


def stall(sock, _):
    sock.recv(1)  # until the client leaves


class Server:
    """Serves `actions` in order, and repeats the last one."""

    def __init__(self):
        self.requests = []
        self.open_connections = set()
        self._actions = deque()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http://127.0.0.1:{self._listener.getsockname()[1]}/v1"
        threading.Thread(target=self._accept, daemon=True).start()

    def will(self, *actions):
        self.requests.clear()
        self._actions = deque(actions)

    def close(self):
        for sock in [self._listener, *self.open_connections]:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            for number in range(10**9):
                sock, _ = self._listener.accept()
                self.open_connections.add(sock)
                threading.Thread(target=self._serve, args=(sock, number), daemon=True).start()

    def _serve(self, sock, number):
        with suppress(OSError), sock, sock.makefile("rb") as reader:
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while start := reader.readline():
                headers = {}
                while line := reader.readline().decode().strip():
                    name, _, value = line.partition(": ")
                    earlier = headers.get(name.lower())
                    headers[name.lower()] = f"{earlier},{value}" if earlier else value
                data = reader.read(int(headers["content-length"]))
                body = data if "form" in headers.get("content-type", "") else json.loads(data)
                request = Received(start.split()[1].decode(), headers, body, number)
                self.requests.append(request)
                action = self._actions.popleft() if len(self._actions) > 1 else self._actions[0]
                action(sock, request)
        self.open_connections.discard(sock)
