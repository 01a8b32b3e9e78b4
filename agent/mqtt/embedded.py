"""A broker inside the process, on loopback only, for a station that has been given none."""

import asyncio
import logging
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from amqtt.adapters import StreamReaderAdapter, StreamWriterAdapter
from amqtt.broker import Broker

from agent.mqtt.settings import Address

LOOPBACK = "127.0.0.1"
_SETTINGS = {
    "listeners": {"default": {"type": "external"}},
    "plugins": {"amqtt.plugins.authentication.AnonymousAuthPlugin": {"allow_anonymous": True}},
}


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
        await broker.external_connected(
            StreamReaderAdapter(reader), StreamWriterAdapter(writer), "default"
        )

    server = await asyncio.start_server(welcome, sock=listener)
    await asyncio.to_thread(stop.wait)
    server.close()
    await asyncio.sleep(0.2)  # for subscribers to get the last messages
    with suppress(asyncio.TimeoutError):
        await asyncio.wait_for(broker.shutdown(), 3)
