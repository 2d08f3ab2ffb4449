"""Jobs whose folder is on a network file system, for which bindfs stands in."""

import asyncio
import errno
import fcntl
import signal
import subprocess

import pytest
from fake_hosts import FakeHost, job_spec
from harness import DETERMINISTIC, Run, clean_run, wait_until

from titan_elastic.config import ConfigError
from titan_elastic.controller import main
from titan_elastic.job.presence import Sign

BASE = DETERMINISTIC | {"training.steps": 100}


@pytest.mark.long
def test_over_caching_mounts_a_job_is_not_thrown_out_and_a_lost_controller_is_replaced(
    mount, network, tmp_path
):
    net, run = network(hosts=2), Run(tmp_path / "run")
    for host in "hub", *net.hosts:
        mount(run.folder, tmp_path / f"mount-{host}")
        net.mounts[host] = tmp_path / f"mount-{host}", run.folder
    # What a host that has died may leave behind.
    for name in ".controller", ".lighthouse":
        (run.folder / name).mkdir()
        (run.folder / name / Sign(0, 1, "dead", 1, 1, 1).name).touch()
    with (tmp_path / "mount-hub" / ".controller.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for host in net.hosts:
            net.start_worker(host)
        first = net.start_job(BASE)
        first.wait_for_replicas([0, 1])

    assert "a job is running in" in net.start_job(BASE, on=net.hosts[0]).wait(code=2).console
    first.kill_all()
    wait_until(lambda: run.events("adopted"), "an interim controller")
    second = net.start_job(BASE)
    second.wait_for("adopted", lambda event: not event["interim"])
    second.wait_for_replicas([0, 1])
    stop = [*net.command_on(net.hosts[0]), "stop", run.folder]
    assert "stopped at step" in subprocess.check_output(stop, text=True)
    [ended] = second.wait().events("job_ended")

    assert [event["step"] for event in run.events("step")] == list(range(1, ended["step"] + 1))
    assert run.states().items() <= clean_run(BASE).states().items()
    assert len(run.events("replica_started")) == 2 and run.faults() == []


@pytest.mark.long
def test_no_step_and_no_restart_waits_for_a_log_that_hangs(mount, start, tmp_path):
    server = mount(tmp_path / "logs", tmp_path / "run" / "logs")
    settings = DETERMINISTIC | {"training.steps": 12}
    job = start(settings | {"inject": ["kill:step=4:replica=0"]}, hold_after=2)
    job.wait_for_step(2)
    server.send_signal(signal.SIGSTOP)
    job.hold_after(11)
    assert job.wait_for_step(11)["replicas"] == [0, 1]
    server.send_signal(signal.SIGCONT)

    assert job.release().wait().states() == clean_run(settings).states()
    assert job.faults() == [(0, "signal")]
    assert all(
        "Training completed" in log.read_text() for log in (tmp_path / "logs").rglob("*rank*")
    )


@pytest.mark.parametrize(("number", "tries"), [(errno.ESTALE, 3), (errno.EACCES, 1)])
def test_a_launch_waits_out_an_outage_of_its_folder(tmp_path, monkeypatch, number, tries):
    monkeypatch.setattr(main, "_OUTAGE_INTERVAL", 0.01)
    made = []

    async def take_epoch():
        made.append(None)
        raise ConfigError("reached") if len(made) == 3 else OSError(number, "failed")

    with pytest.raises(ConfigError, match="reached" if tries == 3 else "cannot write"):
        asyncio.run(main._despite_outages(FakeHost(), job_spec(tmp_path), take_epoch))
    assert len(made) == tries
