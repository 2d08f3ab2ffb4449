"""Stands in for a cluster with network namespaces that share this machine's files."""

import contextlib
import os
import subprocess
import uuid

from harness import COMMAND

_HUB = "10.213.0.1"


class Network:
    """The controller's namespace has the bridge, so the machine's own network is not touched."""

    def __init__(self, start, folder, hosts):
        self._start = start
        self._prefix = f"te{uuid.uuid4().hex[:6]}"
        self.environment = {"TITAN_ELASTIC_CREDENTIALS": str(folder / "credentials")}
        self.hosts = [f"10.213.0.{number + 2}" for number in range(hosts)]
        self.workers = {}
        # By host, a mount and the folder in whose place the host's jobs and workers see it.
        self.mounts = {}

    def inside(self, host):
        return ["ip", "netns", "exec", f"{self._prefix}-{host}"]

    def command_on(self, host):
        bind = ["sh", "-c", 'mount --bind "$1" "$2" && shift 2 && exec "$@"', "sh"]
        return [*self.inside(host), *([*bind, *self.mounts[host]] if self.mounts else []), *COMMAND]

    def run(self, host, command):
        subprocess.run([*self.inside(host), *command.split()], check=True)

    def build(self):
        subprocess.run([*COMMAND, "credentials"], env=os.environ | self.environment, check=True)
        for host in "hub", *self.hosts:
            subprocess.run(["ip", "netns", "add", f"{self._prefix}-{host}"], check=True)
            self.run(host, "ip link set lo up")
        self.run("hub", "ip link add fabric up type bridge")
        self.run("hub", f"ip address add {_HUB}/24 dev fabric")
        for port, host in enumerate(self.hosts):
            peer = f"peer name fabric netns {self._prefix}-{host}"
            self.run("hub", f"ip link add port{port} up master fabric type veth {peer}")
            self.run(host, f"ip address add {host}/24 dev fabric")
            self.run(host, "ip link set fabric up")

    def link_directly(self, name, prefix):
        """Gives the first two hosts a second network, with the addresses PREFIX.1 and PREFIX.2."""
        first, second = self.hosts[:2]
        self.run(
            first, f"ip link add {name} type veth peer name {name} netns {self._prefix}-{second}"
        )
        for number, host in enumerate((first, second), 1):
            self.run(host, f"ip address add {prefix}.{number}/24 dev {name}")
            self.run(host, f"ip link set {name} up")

    def remove(self):
        for host in "hub", *self.hosts:
            subprocess.run(["ip", "netns", "delete", f"{self._prefix}-{host}"])

    def start_worker(self, host, **environment):
        command = [*self.command_on(host), "worker"]
        options = {"toml": None, "env": self.environment | environment, "arguments": []}
        self.workers[host] = self._start(name=f"worker-{host}", command=command, **options)

    def start_job(self, settings, on="hub", flags=()):
        """Starts a paced job, on all hosts unless the settings list them."""
        cluster = {"launcher": "hosts", "hosts": self.hosts, "interface": "fabric"}
        command = [*self.command_on(on), "run", *flags]
        return self._start(cluster | settings, command=command, env=self.environment, paced=True)

    @contextlib.contextmanager
    def cut_off(self, *side):
        """Drops all packets between these hosts and the others."""
        own = " , ".join(_HUB if host == "hub" else host for host in side)
        for host in side:
            self.run(host, "nft add table inet cut")
            for hook, peer in ("input", "saddr"), ("output", "daddr"):
                chain = f"{{ type filter hook {hook} priority 0 ; }}"
                self.run(host, f"nft add chain inet cut {hook} {chain}")
                rule = f"{hook[0]}ifname fabric ip {peer} != {{ {own} }} drop"
                self.run(host, f"nft add rule inet cut {hook} {rule}")
        yield
        for host in side:
            self.run(host, "nft delete table inet cut")


@contextlib.contextmanager
def out_of_reach(folder, *jobs):
    """Hides a folder from the jobs' processes, and from no others. They cannot write there."""

    def run_in_mount_namespaces(*command):
        own = os.readlink("/proc/self/ns/mnt")
        pids = {}
        for process in (each for job in jobs for each in job.processes()):
            with contextlib.suppress(OSError):
                pids[os.readlink(f"/proc/{process.pid}/ns/mnt")] = process.pid
        assert own not in pids
        for pid in pids.values():
            subprocess.run(["nsenter", "--target", str(pid), "--mount", *command], check=True)

    run_in_mount_namespaces("mount", "-t", "tmpfs", "-o", "ro", "tmpfs", folder)
    yield
    run_in_mount_namespaces("umount", "--lazy", folder)
