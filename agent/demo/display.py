"""The demo's subscriber: it knows the station only through MQTT, and prints what it hears."""

import threading
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from rich.console import Console
from rich.table import Table

from agent.config.mqtt import Address, MqttSettings
from agent.messages.schema import LEUKOCYTES, CaptureMessage, CaseMessage, CellMessage
from agent.mqtt.connection import Connector, MqttConnection
from agent.vision.filenames import printable

LAST_WORD = "wbc/demo/end"
FLAG_STYLES = {"positive": "bold red", "possible": "yellow", "negative": "green"}

console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


class Display:
    def __init__(self) -> None:
        self._cells: dict[str, list[CellMessage]] = defaultdict(list)
        self.cases: dict[str, CaseMessage] = {}

    def hear(self, kind: str, payload: bytes) -> None:
        if kind == "cell":
            cell = CellMessage.model_validate_json(payload)
            self._cells[cell.capture].append(cell)
        elif kind == "capture":
            self._show_capture(CaptureMessage.model_validate_json(payload))
        elif kind == "case":
            case = CaseMessage.model_validate_json(payload)
            self.cases[case.case_id] = case

    def _show_capture(self, capture: CaptureMessage) -> None:
        cells = self._cells.pop(capture.capture, [])
        parts = [f"{count} {label}" for label, count in Counter(c.label for c in cells).items()]
        outcome = ", ".join(parts) or capture.reason or "no nucleated cell"
        if in_review := sum(cell.review for cell in cells):
            outcome += f" ({in_review} for review)"
        console.print(f"{printable(capture.capture)}: {outcome}")


def show_case(case: CaseMessage) -> None:
    console.print(f"\nCase {printable(case.case_id)}", style="bold")
    console.print(f"{case.wbc_count} leukocytes, {case.pending_review} cells for review")
    table = Table("class", box=None)
    for heading in ("cells", "%", "95% interval"):
        table.add_column(heading, justify="right")
    for name in LEUKOCYTES:
        share, low, high = (getattr(case, f"{name}_percent{end}") for end in ("", "_low", "_high"))
        table.add_row(name, str(case.counts[name]), f"{share:.1f}", f"{low:.1f} to {high:.1f}")
    console.print(table)
    console.print(f"Erythroblasts per 100 leukocytes: {case.erythroblasts_per_100_wbc:.1f}")
    for value in ("positive", "possible", "negative", "not_assessed"):
        if names := [name for name, flag in case.flags.items() if flag == value]:
            console.print(f"Flags {value}: {', '.join(names)}", style=FLAG_STYLES.get(value))


@contextmanager
def showing_results(address: Address) -> Iterator[None]:
    """Prints each capture as it comes and, at the end, each case."""
    display, ending = Display(), threading.Event()

    def listen(connection: MqttConnection) -> None:
        said = False
        while True:
            connection.poll(0.05)
            if ending.is_set() and not said:
                # The broker keeps order, so this comes back after every result.
                connection.publish(LAST_WORD, b"")
                said = True
            received, connection.received = connection.received, []
            for message in received:
                connection.acknowledge(message)
                if message.topic == LAST_WORD:
                    return
                display.hear(message.topic.rpartition("/")[2], bytes(message.payload))

    connector = Connector(address, MqttSettings(protocol="3.1.1"), anonymous=True)
    with closing(connector.connect("wbc-demo")) as connection, ThreadPoolExecutor(1) as thread:
        connection.subscribe("wbc/#")
        connection.poll(1)
        listening = thread.submit(listen, connection)
        try:
            yield
        finally:
            ending.set()
        listening.result()
    for case in display.cases.values():
        show_case(case)
