"""Hosts on this machine, as network and mount namespaces, with an S3 server and no route out.

Two bridges lie in a namespace of their own: one joins the hosts, and one leads to the store, so
that its traffic can be counted. It needs root, iproute2, s3fs and SeaweedFS's `weed`.
"""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

Process = subprocess.Popen[str]

STORE = "10.77.1.1"
NETWORKS = {"job": "10.77.0", "store": "10.77.1"}
CLIENT = {
    "AWS_ENDPOINT_URL": f"http://{STORE}:8333",
    "AWS_ACCESS_KEY_ID": "dummy",
    "AWS_SECRET_ACCESS_KEY": "dummy",
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
}
# Gloo listens on the address of the host's name.
ENTER = 'hostname "$1" && mount --bind "$2" "$3" && cd "$3/disk" && shift 3 && exec "$@"'


def ip(line: str) -> bytes:
    return subprocess.run(["ip", *line.split()], check=True, stdout=subprocess.PIPE).stdout


class Cluster(contextlib.ExitStack):
    def __init__(self, home: Path, size: int) -> None:
        super().__init__()
        self.home, self.hub, self._ports = (
            home,
            f"jfeat-{uuid.uuid4().hex[:6]}",
            itertools.count(7000),
        )
        self.hosts = [f"{self.hub}-{i}" for i in range(size)]

    def build(self) -> None:
        for name in (self.hub, *self.hosts):
            ip(f"netns add {name}")
            self.callback(ip, f"netns delete {name}")
            ip(f"-n {name} link set lo up")
        for bridge, network in NETWORKS.items():
            ip(f"-n {self.hub} link add {bridge} up type bridge")
            for i, host in enumerate(self.hosts):
                ip(f"-n {self.hub} link add {bridge}{i} up type veth peer {bridge} netns {host}")
                ip(f"-n {self.hub} link set {bridge}{i} master {bridge}")
                ip(f"-n {host} address add {network}.{10 + i}/24 dev {bridge}")
                ip(f"-n {host} link set {bridge} up")
        ip(f"-n {self.hub} address add {STORE}/24 dev store")
        for i in range(len(self.hosts)):
            (self.home / f"hosts/{i}/disk").mkdir(parents=True)
        (self.home / "store").mkdir()
        keys = {"accessKey": "dummy", "secretKey": "dummy"}
        user = {
            "name": "dummy",
            "credentials": [keys],
            "actions": ["Admin", "Read", "Write", "List"],
        }
        (self.home / "s3.json").write_text(json.dumps({"identities": [user]}))

    def _start(
        self, namespace: str, *command: Any, output: Any = subprocess.PIPE, **env: Any
    ) -> Process:
        env = {"PATH": os.environ["PATH"], "JAX_PLATFORMS": "cpu", **CLIENT, **env}
        process = subprocess.Popen(
            ["ip", "netns", "exec", namespace, *map(str, command)],
            env={name: str(value) for name, value in env.items()},
            cwd=self.home,
            text=True,
            stdout=output,
            stderr=subprocess.STDOUT,
        )
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def client(self, code: str) -> None:
        """Run Python beside the store, with `s3` as its file system."""
        script = f"import s3fs; s3 = s3fs.S3FileSystem()\n{code}"
        process = self._start(self.hub, sys.executable, "-c", script)
        output, _ = process.communicate(timeout=120)
        if process.returncode:
            raise OSError(output)

    def start_store(self) -> None:
        options = f"-ip={STORE} -ip.bind={STORE} -dir=store -s3 -s3.config=s3.json -volume.max=64"
        options += " -master.volumeSizeLimitMB=64 -master.telemetry=false"
        with open(self.home / "store.log", "a") as log:
            self.store = self._start(self.hub, "weed", "server", *options.split(), output=log)
        for tries in itertools.count():
            try:
                return self.client("s3.makedirs('lab', exist_ok=True); s3.pipe('lab/ready', b'1')")
            except OSError:
                if tries == 30 or self.store.poll() is not None:
                    raise
                time.sleep(1)

    def disk(self, host: int) -> Path:
        return self.home / f"hosts/{host}/disk"

    def job(
        self, count: int, *command: Any, cores: Sequence[int] = (), **env: Any
    ) -> list[Process]:
        """A command on the first hosts. Each sees its own disk, and none of the others'."""
        seen, coordinator = self.home / "hosts", f"10.77.0.10:{next(self._ports)}"
        env |= {name: seen / "disk" for name in ("HOME", "TMPDIR")}
        env |= {"JFEAT_COORDINATOR": coordinator, "JFEAT_PROCESSES": count} if count > 1 else {}
        return [
            self._start(
                *(host, "unshare", "--mount", "--uts", "sh", "-c", ENTER, "host"),
                *(f"10.77.0.{10 + i}", seen / str(i), seen),
                *(("taskset", "--cpu-list", cores[i % len(cores)]) if cores else ()),
                *command,
                JFEAT_PROCESS=i,
                **env,
            )
            for i, host in enumerate(self.hosts[:count])
        ]

    def served(self, way: str = "tx") -> list[int]:
        """The bytes that the store has sent to each host; with "rx", received from it."""
        links = {own["ifname"]: own for own in json.loads(ip(f"-n {self.hub} -j -s link"))}
        return [links[f"store{i}"]["stats64"][way]["bytes"] for i in range(len(self.hosts))]

    def link(self, host: int, state: str) -> None:
        """Take a host "down" from both networks, or bring it "up"."""
        for bridge in NETWORKS:
            ip(f"-n {self.hub} link set {bridge}{host} {state}")

    def limit(self, megabits: int) -> None:
        """What each host may send to the others in a second."""
        for host in self.hosts:
            shaping = f"root tbf rate {megabits}mbit burst 64kb latency 200ms"
            ip(f"netns exec {host} tc qdisc replace dev job {shaping}")
