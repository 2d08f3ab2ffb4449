"""Which replica the controller kills for a hang, given the heartbeats of all its hosts."""

from types import SimpleNamespace

from titan_elastic.controller import hang_monitor
from titan_elastic.controller.incarnation import Incarnation, Stage
from titan_elastic.controller.placement import DeviceRange
from titan_elastic.policy.hangs import Phase
from titan_elastic.policy.restarts import RestartPolicy


class Cluster:
    """The controller's watch over hosts that say what the test tells them to, once a second."""

    def __init__(self, monkeypatch, replicas, hosts_each):
        self.now, self.put_down, self.signalled, self.warnings = 0, [], [], []
        monkeypatch.setattr(hang_monitor, "time", SimpleNamespace(monotonic=lambda: self.now))
        cluster = self

        class AgentClient:
            def do(self, command, name, hang=None, number=None):
                orders = cluster.put_down if hang else cluster.signalled
                orders.append((name, self, hang))

        self.lives = [
            Incarnation(
                r,
                str(r),
                [DeviceRange(AgentClient()) for _ in range(hosts_each)],
                Stage.ADMITTED,
                step=5,
            )
            for r in range(replicas)
        ]
        lives = {life.token: life for life in self.lives}
        record = SimpleNamespace(write=lambda event: self.warnings.append(event.text))
        job = SimpleNamespace(lives=lives, policy=RestartPolicy(replicas))
        self.watch = hang_monitor.HangMonitor(0, job, record)

    def run(self, seconds, *pulses):
        """Takes for each replica the pulse of each host's only rank. Stops at the first kill."""
        for _ in range(seconds):
            self.now += 1
            for life, own in zip(self.lives, pulses, strict=True):
                for rank, (host, pulse) in enumerate(zip(life.hosts, own, strict=True)):
                    self.watch.hear(life, {"host": host, "pulses": [(rank, pulse)]})
                    if self.put_down:
                        return self.put_down[0]
        return None


COMPUTING, LOADING, WAITING = ({"phase": p} for p in (Phase.COMPUTE, Phase.LOAD, Phase.WAITING))


def test_a_replica_is_judged_as_a_whole_over_its_hosts(monkeypatch):
    cluster = Cluster(monkeypatch, replicas=2, hosts_each=2)
    compiling = {"phase": Phase.COMPILE, "working": True}
    assert cluster.run(1000, [COMPUTING, compiling], [WAITING] * 2) is None

    frozen = COMPUTING | {"serial": 1, "silence": 20}
    name, host, hang = cluster.run(20, [COMPUTING, frozen], [WAITING] * 2)
    assert (name, host, hang["rank"]) == ("0", cluster.lives[0].hosts[1], 1)


def test_replicas_that_all_stand_still_are_spared_while_their_state_is_unsaved(monkeypatch):
    cluster = Cluster(monkeypatch, replicas=2, hosts_each=1)
    assert cluster.run(90, [LOADING], [LOADING]) is None
    assert ["stuck in loading data" in text for text in cluster.warnings] == [True, True]
    assert cluster.run(2, [LOADING], [WAITING | {"serial": 1}])[0] == "0"


def test_a_last_holder_is_spared_only_until_its_step_is_saved(monkeypatch):
    cluster = Cluster(monkeypatch, replicas=2, hosts_each=1)
    cluster.lives[1].holds(0, 0)
    assert cluster.run(90, [LOADING], [WAITING]) is None
    cluster.watch.saved(5)
    assert cluster.run(1, [LOADING], [WAITING])[0] == "0"


def test_a_last_holder_is_told_to_break_off_its_read_before_it_is_killed(monkeypatch):
    cluster = Cluster(monkeypatch, replicas=1, hosts_each=1)
    assert cluster.run(105, [LOADING]) is None
    assert len(cluster.signalled) == 1
    assert cluster.run(10, [LOADING])[0] == "0"
