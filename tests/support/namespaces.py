"""Stands in for a cluster with network namespaces that share this machine's files."""

import contextlib
import os
import subprocess
import uuid

from harness import COMMAND


class Network:
    """The controller's namespace has the bridge, so the machine's own network is not touched."""

    def __init__(self, start, folder, hosts):
        self._start = start
        self._prefix = f"te{uuid.uuid4().hex[:6]}"
        self.environment = {"TITAN_ELASTIC_CREDENTIALS": str(folder / "credentials")}
        self.hosts = [f"10.213.0.{number + 2}" for number in range(hosts)]
        self.workers = {}

    def inside(self, host):
        return ["ip", "netns", "exec", f"{self._prefix}-{host}"]

    def run(self, host, command):
        subprocess.run([*self.inside(host), *command.split()], check=True)

    def build(self):
        subprocess.run([*COMMAND, "credentials"], env=os.environ | self.environment, check=True)
        for host in "hub", *self.hosts:
            subprocess.run(["ip", "netns", "add", f"{self._prefix}-{host}"], check=True)
            self.run(host, "ip link set lo up")
        self.run("hub", "ip link add fabric up type bridge")
        self.run("hub", "ip address add 10.213.0.1/24 dev fabric")
        for port, host in enumerate(self.hosts):
            peer = f"peer name fabric netns {self._prefix}-{host}"
            self.run("hub", f"ip link add port{port} up master fabric type veth {peer}")
            self.run(host, f"ip address add {host}/24 dev fabric")
            self.run(host, "ip link set fabric up")

    def remove(self):
        for host in "hub", *self.hosts:
            subprocess.run(["ip", "netns", "delete", f"{self._prefix}-{host}"])

    def start_worker(self, host, **environment):
        command = [*self.inside(host), *COMMAND, "worker"]
        options = {"toml": None, "env": self.environment | environment, "arguments": []}
        self.workers[host] = self._start(name=f"worker-{host}", command=command, **options)

    def start_job(self, settings):
        """Starts a paced job, on all hosts unless the settings list them."""
        cluster = {"launcher": "hosts", "hosts": self.hosts, "interface": "fabric"}
        command = [*self.inside("hub"), *COMMAND, "run"]
        return self._start(cluster | settings, command=command, env=self.environment, paced=True)

    @contextlib.contextmanager
    def cut_off(self, host):
        self.run(host, "nft add table inet cut")
        for hook in "input", "output":
            self.run(
                host, f"nft add chain inet cut {hook} {{ type filter hook {hook} priority 0 ; }}"
            )
            self.run(host, f"nft add rule inet cut {hook} {hook[0]}ifname fabric drop")
        yield
        self.run(host, "nft delete table inet cut")
