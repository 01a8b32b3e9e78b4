"""A message to the broker and back, with the station's own credentials and topics."""

import json
import time
import uuid
from contextlib import ExitStack, closing

from agent.config import Config
from agent.config.mqtt import Address, MqttSettings
from agent.doctor.diagnosis import Diagnosis
from agent.errors import UserError
from agent.messages.schema import StationId
from agent.mqtt.connection import Connector, MqttConnection
from agent.mqtt.embedded import embedded_broker

ECHO_S = 5.0


def check_broker(config: Config) -> Diagnosis:
    origin = StationId(config.site, config.station)
    try:
        with ExitStack() as stack:
            if config.broker is not None:
                connector = Connector(Address.parse(config.broker), config.mqtt)
            else:
                address = stack.enter_context(embedded_broker(0))
                connector = Connector(address, MqttSettings(protocol="3.1.1"), anonymous=True)
            # With the agent's own client id, the broker would disconnect the agent.
            connection = stack.enter_context(
                closing(connector.connect(f"wbc-doctor-{uuid.uuid4().hex[:12]}"))
            )
            return _round_trip(
                connection, origin, str(connector.address) if config.broker else "embedded"
            )
    except UserError as error:
        remedy = "check `broker`, the `mqtt` settings and password, and that the broker is running"
        return Diagnosis.of_error("broker", error, remedy)


def _round_trip(connection: MqttConnection, origin: StationId, name: str) -> Diagnosis:
    topic = origin.topic("doctor")
    payload = json.dumps({"schema": 1} | origin.envelope(uuid.uuid4().hex)).encode()
    allow = f"in the broker's access list, let this user write and read {origin.topic('#')}"
    connection.subscribe(topic)
    began = time.monotonic()
    connection.publish(topic, payload)
    while (waited := time.monotonic() - began) < ECHO_S:
        if any(message.payload == payload for message in connection.received):
            return Diagnosis("broker", "ok", f"{name}: a round trip took {waited * 1000:.0f} ms")
        for _, reason in connection.acks:
            if reason.is_failure:
                return Diagnosis("broker", "failed", f"{name} refused a message: {reason}", allow)
        connection.poll(0.1)
    # Only MQTT 5 tells of a refusal, so only there does an acknowledgement mean anything.
    if connection.version_5 and connection.acks:
        return Diagnosis("broker", "warning", f"{name} took a message but sent none back", allow)
    return Diagnosis("broker", "failed", f"{name} sent no message back in {ECHO_S:.0f} s", allow)
