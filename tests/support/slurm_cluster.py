"""A private SLURM cluster on this machine, from Debian's packages.

srun listens on every interface whatever it is told, so the cluster has a network namespace of its
own with nothing but loopback. All ports are free there.
"""

import contextlib
import ctypes
import os
import shutil
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

import psutil
from harness import wait_until

PROGRAMS = ["munged", "slurmctld", "slurmd", "sbatch", "unshare", "nsenter", "ip"]

CONFIG = """\
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort=6817
SlurmUser=root
AuthType=auth/munge
AuthInfo=socket={folder}/munge.socket,cred_expire=5
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
SlurmdParameters=config_overrides
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
PreemptType=preempt/partition_prio
PreemptMode=CANCEL
PartitionName=main Nodes=ALL Default=YES State=UP GraceTime=600
PartitionName=urgent Nodes=ALL State=UP PriorityTier=2
PartitionName=short Nodes=ALL State=UP MaxTime=1
"""


def why_not():
    if missing := [program for program in PROGRAMS if not shutil.which(program)]:
        return f"{', '.join(missing)} not found; .ci/slurm installs them"
    if os.geteuid():
        return "slurmd needs root"
    if subprocess.run(["unshare", "--net", "true"], capture_output=True).returncode:
        return "cannot make a network namespace"
    return None


class Cluster:
    def __init__(self, nodes):
        self.nodes = [f"node{number}" for number in range(1, nodes + 1)]
        # Not pytest's folder: its path is too long for the daemons' Unix sockets.
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))
        self.env = {"SLURM_CONF": str(self.folder / "slurm.conf")}
        self._daemons, self._slurmds = [], {}

    def start(self):
        folder = self.folder
        config = CONFIG.format(host=socket.gethostname().split(".")[0], folder=folder)
        for port, node in enumerate(self.nodes, 6818):
            config += f"NodeName={node} NodeAddr=127.0.0.1 Port={port} CPUs=2\n"
            (folder / node).mkdir()
        (folder / "slurm.conf").write_text(config)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(os.urandom(128))
        # munged insists that anyone can reach its socket.
        folder.chmod(0o755)

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        munged = ["munged", "--foreground", f"--socket={folder}/munge.socket", *files]
        self._daemon("munged", "unshare", "--net", *munged)
        self._namespace = f"/proc/{self._daemons[0].pid}/ns/net"
        # A command that starts with this runs in the cluster's network.
        self.enter = ["nsenter", f"--net={self._namespace}"]
        self._wait((folder / "munge.socket").exists, "munged")
        self.run("ip", "link", "set", "lo", "up")
        # SLURM resolves with AI_ADDRCONFIG, to which 127.0.0.1 alone means no IPv4.
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")

        self._daemon("slurmctld", *self.enter, "slurmctld", "-D")
        for node in self.nodes:
            self._daemon(node, *self.enter, "slurmd", "-D", "-N", node)
            self._slurmds[node] = self._daemons[-1]
        idle = ["sinfo", "--noheader", "--Node", "-pmain", "--states=idle", "--format=%N %t"]
        expected = [f"{node} idle" for node in self.nodes]
        self._wait(lambda: self.run(*idle).splitlines() == expected, "idle nodes")

    def stop(self):
        """Kills all that is in the cluster's network: slurmstepd leaves its parent and session."""
        if not self._daemons:
            return
        with contextlib.suppress(OSError):
            network = os.readlink(self._namespace)
            assert network != os.readlink("/proc/self/ns/net")
            while pids := [pid for pid in psutil.pids() if _network(pid) == network]:
                for pid in pids:
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
        for daemon in self._daemons:
            daemon.kill()
            daemon.wait()
        print(self._logs())
        shutil.rmtree(self.folder)

    @contextlib.contextmanager
    def inside(self):
        """Moves this thread, and so what it starts, into the cluster's network for a while."""
        setns = ctypes.CDLL(None).setns
        with open("/proc/thread-self/ns/net") as home, open(self._namespace) as ours:
            assert setns(ours.fileno(), 0) == 0
            try:
                yield
            finally:
                assert setns(home.fileno(), 0) == 0

    def run(self, *command):
        result = subprocess.run(
            [*self.enter, *command], env=os.environ | self.env, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stderr
        return result.stdout

    def queue(self, field="%i", states="pending,running,completing"):
        return self.run("squeue", "-h", f"--states={states}", f"--format={field}").splitlines()

    def job_on(self, node):
        [job] = self.run("squeue", "-h", "-tR", f"--nodelist={node}", "--format=%i").split()
        return job

    def set_down(self, node):
        self.run("scontrol", "update", f"NodeName={node}", "State=DOWN", "Reason=test")

    def kill_node(self, node):
        """As a power cut would. SLURM is told at once, where it would take minutes to notice."""
        doomed, network = {psutil.Process(self._slurmds[node].pid)}, os.readlink(self._namespace)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if _network(process.pid) == network and _node_of(process) == node:
                    doomed |= {process, *(p for p in process.parents() if p.name() == "slurmstepd")}
        for number in signal.SIGSTOP, signal.SIGKILL:
            for process in doomed:
                with contextlib.suppress(psutil.Error):
                    process.send_signal(number)
        self.set_down(node)

    def _daemon(self, name, *command):
        with (self.folder / f"{name}.log").open("w") as log:
            self._daemons.append(
                subprocess.Popen(
                    command, env=os.environ | self.env, stdout=log, stderr=log, cwd=self.folder
                )
            )

    def _wait(self, condition, what):
        def met():
            assert all(daemon.poll() is None for daemon in self._daemons), self._logs()
            return condition()

        wait_until(met, what)

    def _logs(self):
        return "\n".join(f"{log.name}:\n{log.read_text()}" for log in self.folder.glob("*.log"))


def _node_of(process):
    return process.environ().get("SLURMD_NODENAME")


def _network(pid):
    try:
        return os.readlink(f"/proc/{pid}/ns/net")
    except OSError:
        return None
