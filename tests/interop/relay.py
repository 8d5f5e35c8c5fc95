"""A poor network in front of a server on loopback: it adds latency, and has outages."""

import asyncio
import contextlib
import threading
import time

from servers import free_ports

OUTAGES = ("503", "refused", "stalled")
SLOW_DOWN = b"HTTP/1.1 503 Slow Down\r\nContent-Length: 0\r\n\r\n"


class Relay:
    """Passes bytes on to a port and back. It is much lighter than `servers.Proxy`, which parses each request.

    Attributes:
        port: Where it listens.
        fetched: The bytes of all replies, with their headers.
        requests: How many have come.
        outage_began: It is set once the outage has begun.
    """

    def __init__(self, target, latency=0.0):
        self.port = free_ports(1)[0]
        self.fetched = self.requests = 0
        self.outage_began = threading.Event()
        self._target, self._latency = target, latency
        self._planned, self._outage, self._outage_ends = None, None, 0.0
        self._clients = set()
        self._loop = asyncio.new_event_loop()
        self._loop.run_until_complete(self._listen())
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def plan_outage(self, kind, seconds, after_bytes):
        """Has one of the `OUTAGES` begin in the middle of a reply, once that many more bytes have been fetched."""
        self._planned = kind, seconds, self.fetched + after_bytes

    async def _listen(self):
        self._server = await asyncio.start_server(self._serve, "127.0.0.1", self.port, backlog=512)

    def _is(self, kind):
        return self._outage == kind and time.monotonic() < self._outage_ends

    def _begin_outage(self):
        self._outage, seconds, _ = self._planned
        self._planned, self._outage_ends = None, time.monotonic() + seconds
        if self._outage == "refused":
            self._server.close()
            for client in self._clients:
                client.transport.abort()
            self._loop.call_later(seconds, lambda: self._loop.create_task(self._listen()))
        self.outage_began.set()

    async def _serve(self, from_client, to_client):
        self._clients.add(to_client)
        from_server, to_server = await asyncio.open_connection("127.0.0.1", self._target)
        replies = asyncio.create_task(self._pass_replies(from_server, to_client))
        with contextlib.suppress(ConnectionError):
            await self._pass_requests(from_client, to_client, to_server)
        replies.cancel()
        self._clients.remove(to_client)
        to_client.close()
        to_server.close()

    async def _pass_requests(self, from_client, to_client, to_server):
        is_refused = False
        while data := await from_client.read(1 << 16):
            if data.startswith((b"GET /", b"HEAD /", b"PUT /", b"POST /", b"DELETE /")):
                self.requests += 1
                await asyncio.sleep(self._latency)
                if is_refused := self._is("503"):
                    to_client.write(SLOW_DOWN)
            if not is_refused:
                to_server.write(data)
                await to_server.drain()

    async def _pass_replies(self, from_server, to_client):
        with contextlib.suppress(ConnectionError):
            while data := await from_server.read(1 << 16):
                if self._planned and self.fetched + len(data) > self._planned[2]:
                    self._begin_outage()
                if self._is("stalled"):
                    await asyncio.sleep(self._outage_ends - time.monotonic())
                self.fetched += len(data)
                to_client.write(data)
                await to_client.drain()
        to_client.close()
