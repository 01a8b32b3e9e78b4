"""`agent run` as a real process, with a capture folder, a state folder and a configuration."""

import json
import signal
import subprocess
import sys

import yaml

from harness.broker import wait_until

TOPIC = "wbc/v1/north/bench-1"


class Station:
    def __init__(self, root):
        self.folder, self.state = root / "captures", root / "state"
        self.folder.mkdir(parents=True)
        self._config, self._log = root / "agent.yaml", root / "agent.log"
        self.process = None
        self.settings = {
            "site": "north",
            "station": "bench-1",
            "state": str(self.state),
            "inference": {"backend": "cpu"},
            "captures": {"poll_s": 0.1, "quiet_s": 0.1},
            "mqtt": {"embedded_port": 0, "stats_s": 0.5},
        }

    def configure(self, **settings):
        for key, value in settings.items():
            merge = isinstance(value, dict)
            self.settings[key] = self.settings.get(key, {}) | value if merge else value
        return self

    def add(self, path, content):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(content)
        return file

    def spawn(self, *arguments, prelude="", **options):
        """`prelude` is Python that runs first, to plant a fault."""
        with self._log.open("w") as log:
            command = self._command("run", self.folder, *arguments, prelude=prelude)
            self.process = subprocess.Popen(command, stdout=log, stderr=log, **options)
        return self.process

    def start(self, *arguments, **options):
        self.spawn(*arguments, **options)
        wait_until(lambda: "ready:" in self.log or self.process.poll() is not None)
        assert "ready:" in self.log, self.log
        return self

    def once(self, *arguments, expect=0, **options):
        assert self.spawn("--once", *arguments, **options).wait(600) == expect, self.log
        return self

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        assert self.process.wait(60) == 0, self.log

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    def ask(self, *arguments):
        return subprocess.run(self._command(*arguments), capture_output=True, text=True)

    def status(self):
        return json.loads(self.ask("status", "--json").stdout)

    @property
    def log(self):
        return self._log.read_text()

    def write_config(self):
        self._config.write_text(yaml.safe_dump(self.settings))
        return self._config

    def _command(self, *arguments, prelude=""):
        program = f"{prelude}\nfrom agent.cli.main import main\nmain()"
        return [
            sys.executable,
            "-c",
            program,
            *map(str, arguments),
            "--config",
            self.write_config(),
        ]
