"""A broker inside the process, on loopback only, for a station that has been given none."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from amqtt.adapters import StreamReaderAdapter, StreamWriterAdapter
from amqtt.broker import Broker

from agent.config.mqtt import Address

LOOPBACK = "127.0.0.1"
LEVEL_3_1_1 = 4
CONNACK_WRONG_VERSION = b"\x20\x02\x00\x01"
_SETTINGS = {
    "listeners": {"default": {"type": "external"}},
    "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
}


class _Resumed(StreamReaderAdapter):
    """A stream whose first bytes have already been read."""

    def __init__(self, start: bytes, reader: asyncio.StreamReader) -> None:
        super().__init__(reader)
        self._start = start

    async def read(self, n: int = -1) -> bytes:
        head, self._start = self._start[:n], self._start[n:]
        return head if head and len(head) == n else head + await super().read(n - len(head))


@contextmanager
def embedded_broker(port: int) -> Iterator[Address]:
    """Listens on `port`, or on a free one if that is taken. It speaks MQTT 3.1.1."""
    for noisy in ("amqtt", "transitions"):
        logging.getLogger(noisy).setLevel(logging.CRITICAL)
    try:
        listener = socket.create_server((LOOPBACK, port))
    except OSError:
        listener = socket.create_server((LOOPBACK, 0))
    stop = threading.Event()
    thread = threading.Thread(
        target=lambda: asyncio.run(_serve(listener, stop)), name="broker", daemon=True
    )
    thread.start()
    try:
        yield Address(LOOPBACK, listener.getsockname()[1], tls=False)
    finally:
        stop.set()
        thread.join(10)


async def _serve(listener: socket.socket, stop: threading.Event) -> None:
    # Clients that vanish leave failed tasks behind, which are no news to the user.
    asyncio.get_running_loop().set_exception_handler(lambda loop, context: None)
    broker = Broker(dict(_SETTINGS))
    await broker.start()

    async def welcome(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        with closing(writer):
            start = await reader.readuntil(b"MQTT") + await reader.readexactly(1)
            # amqtt would misread an MQTT 5 greeting and wait for ever, so it never sees one.
            if start[-1] != LEVEL_3_1_1:
                writer.write(CONNACK_WRONG_VERSION)
                return
            await broker.external_connected(
                _Resumed(start, reader), StreamWriterAdapter(writer), "default"
            )

    server = await asyncio.start_server(welcome, sock=listener)
    await asyncio.to_thread(stop.wait)
    server.close()
    await asyncio.sleep(0.2)  # for subscribers to get the last messages
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(broker.shutdown(), 3)
