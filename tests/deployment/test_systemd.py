"""The units, the example configuration and the install script."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from agent.config import load_config

SYSTEMD = Path(__file__).parents[2] / "systemd"
needs_systemd = pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")

# Whatever is written lands in overlays that only this test sees, and the real systemd is hidden.
PRIVATE_MACHINE = """
set -e
for folder in /etc /opt /srv /usr/local /var/lib /var/log; do
    layer=$SCRATCH/layers$folder
    mkdir -p $layer/upper $layer/work
    mount -t overlay overlay -o lowerdir=$folder,upperdir=$layer/upper,workdir=$layer/work $folder
done
mount -t tmpfs tmpfs /run
export PATH=$SCRATCH/bin:/usr/sbin:/usr/bin:/sbin:/bin
"""
# Stands in for the download of packages. Its `agent` tells how it was called.
PYTHON = """#!/bin/sh
case $2 in
    venv) mkdir -p $3/bin; cp $0 $3/bin/python; cp $0 $3/bin/agent ;;
    pip) echo "$@" >>/opt/wbc-agent/pip.log ;;
    --config) echo "$(id -un)|$WBC_MQTT_PASSWORD|$WBC_CAPTURES|$*" ;;
esac
"""


@needs_systemd
def test_the_units_verify_without_a_remark():
    units = sorted(SYSTEMD.glob("*.service"))
    done = subprocess.run(["systemd-analyze", "verify", *units], capture_output=True, text=True)
    assert done.returncode == 0 and "wbc-" not in done.stdout + done.stderr, done.stderr
    assert len(units) == 3


def test_the_agents_sandbox_has_nothing_that_hides_a_gpu():
    keys = set(re.findall(r"^(\w+)=", (SYSTEMD / "wbc-agent.service").read_text(), re.MULTILINE))
    assert {"User", "WatchdogSec", "ProtectSystem", "RequiresMountsFor", "LoadCredential"} <= keys
    hiding = {"PrivateDevices", "PrivateUsers", "DevicePolicy", "DeviceAllow", "ProtectClock"}
    assert not keys & (hiding | {"ProcSubset", "MemoryDenyWriteExecute"})


def test_the_example_configuration_loads_with_and_without_its_optional_lines(tmp_path):
    assert load_config(SYSTEMD / "agent.yaml").broker is None
    everything = tmp_path / "agent.yaml"
    everything.write_text(re.sub(r"#(?=\w+:)", "", (SYSTEMD / "agent.yaml").read_text()))
    config = load_config(everything)
    assert config.broker.startswith("mqtts://") and config.mqtt.username == config.station


@pytest.fixture
def machine(tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/python3").write_text(PYTHON)
    (tmp_path / "bin/python3").chmod(0o755)

    def run(script):
        command = [shutil.which("unshare") or "unshare", "--mount", "bash", "-c"]
        variables = {"SCRATCH": tmp_path, "INSTALL": SYSTEMD / "install.sh"}
        return subprocess.run(
            [*command, PRIVATE_MACHINE + script], env=variables, capture_output=True, text=True
        )

    if sys.platform != "linux" or run("").returncode:
        pytest.skip("needs root, for private mounts")
    return run


@needs_systemd
def test_a_second_install_keeps_what_the_site_has_set(machine):
    done = machine("""
        "$INSTALL" --cpu '/mnt/100% scope $1' >/dev/null
        echo 'station: ours' >>/etc/wbc-agent/agent.yaml
        echo 's3 "cret' >/etc/wbc-agent/mqtt-password
        "$INSTALL" --cpu >/dev/null
        tail -1 /etc/wbc-agent/agent.yaml
        stat -c '%U %a' /etc/wbc-agent/mqtt-password /var/lib/wbc-agent
        systemctl is-enabled wbc-agent.service
        wc -l </opt/wbc-agent/pip.log
        /usr/local/bin/wbc-agent doctor --json
        systemd-analyze verify wbc-agent.service
        SYSTEMD_LOG_LEVEL=debug systemd-analyze verify wbc-agent.service 2>&1 | grep '100%'
    """)
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[:6] == [
        "station: ours",
        "root 600",
        "wbc-agent 750",
        "enabled",
        "2",
        'wbc-agent|s3 "cret|/mnt/100% scope $1|doctor --config /etc/wbc-agent/agent.yaml --json',
    ]
    assert "RequiresMountsFor: /mnt/100% scope $1" in done.stdout
    assert "Environment: WBC_CAPTURES=/mnt/100% scope $1" in done.stdout


@needs_systemd
def test_a_dashboard_install_enables_no_agent(machine):
    done = machine('"$INSTALL" --dashboard >/dev/null; systemctl is-enabled wbc-{dashboard,agent}')
    assert done.stdout.split() == ["enabled", "disabled"]


@pytest.mark.parametrize("arguments", ["--gpu", "/a /b", "'/a\"b'", "/tmp/captures"])
def test_bad_arguments_install_nothing(machine, arguments):
    done = machine(f'"$INSTALL" {arguments} || ls -d /opt/wbc-agent /etc/wbc-agent')
    assert done.stderr.startswith("error: ") and not done.stdout
