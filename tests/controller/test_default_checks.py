"""With no key set and no determinism, no corrupt step is kept and no broken link stops the job."""

import json

import pytest
from harness import clean_run, long_or_soak, wait_until

THREE = {"debug.seed": 7, "group_size": 3, "training.steps": 40}
TWO = THREE | {"group_size": 2}


@pytest.fixture
def start_unsound(start):
    def start_unsound(settings, how, **options):
        settings = settings | {"experimental.custom_import": "unsound"}
        return start(settings, env={"UNSOUND": json.dumps(how)}, **options)

    return start_unsound


def curve(run):
    """Returns the loss and the norm of every commit, also of any that was done again."""
    return [each[key] for each in run.events("step") for key in ("step", "loss", "grad_norm")]


def has_only_clean_steps(job, settings):
    return curve(job) == pytest.approx(curve(clean_run(settings)), rel=1e-4)


@pytest.mark.long
def test_a_flipped_bit_reaches_no_step(start_unsound):
    job = start_unsound(THREE, {"flip": [1, 22]}).wait()

    assert has_only_clean_steps(job, THREE)
    assert [(e["replica"], e["step"]) for e in job.events("corrupt")] == [(1, 22)]


@pytest.mark.long
def test_a_flipped_bit_is_found_before_the_sound_replicas_leave(start_unsound):
    job = start_unsound(THREE, {"flip": [0, 22]}, hold_after=21)
    job.wait_for_step(21)
    job.scale(1)
    job.release().wait()

    assert has_only_clean_steps(job, THREE)
    assert [event["replica"] for event in job.events("corrupt")] == [0]
    assert job.events("step")[-1]["replicas"] == [0]


@pytest.mark.long
@pytest.mark.parametrize("replicas", [1, 2])
def test_a_bit_that_flips_between_two_steps_needs_no_majority(start_unsound, replicas):
    job = start_unsound(TWO | {"replicas": replicas}, {"flip_between_steps": [0, 22]}).wait()

    losses = {event["step"]: event["loss"] for event in clean_run(TWO).events("step")}
    assert all(e["loss"] == pytest.approx(losses[e["step"]], rel=1e-4) for e in job.events("step"))
    assert [event["replica"] for event in job.events("corrupt")] == [0]
    assert len(job.events("rewind")) == (replicas == 1)


@pytest.mark.long
@pytest.mark.parametrize(("settings", "overlap"), [(TWO, "auto"), (THREE, "on")])
def test_a_gradient_that_is_far_too_large_reaches_no_step(start_unsound, settings, overlap):
    how = {"huge": [1, 10], "factor": 1e6}
    job = start_unsound(settings | {"overlap_exchange": overlap}, how).wait()

    assert has_only_clean_steps(job, settings)
    assert job.faults() == [(1, "wrong result")] * 2
    assert "of step 10 failed an audit" in job.events("fault")[0]["cause"]
    assert len(job.events("quarantined")) == 1


@pytest.mark.long
def test_a_gradient_whose_norm_overflows_reaches_no_step_and_costs_its_device(start_unsound):
    job = start_unsound(TWO, {"huge": [1, 10], "factor": 1e25}).wait()

    assert has_only_clean_steps(job, TWO)
    assert {event["replica"] for event in job.events("not_finite")} == {1}
    assert job.faults() == [(1, "wrong result")] * 2


@pytest.mark.long
@pytest.mark.parametrize("settings", [TWO, THREE])
def test_state_that_is_not_healed_ends_the_job_saved_and_is_named(start_unsound, settings):
    job = start_unsound(settings | {"inject": ["kill:step=12:replica=1"]}, {"counter": True})
    [ended] = job.wait(code=1).events("job_ended")

    assert "come apart 3 times" in ended["reason"] and "in norm.weight." in ended["reason"]
    step = job.events("corrupt")[0]["step"]
    if settings is TWO:
        sides = {each.name for each in job.folder.glob(f"*/disputed-{step}-*")}
        assert sides == {f"disputed-{step}-replica0", f"disputed-{step}-replica1"}
    else:
        assert ended["saved_step"] == ended["step"] > step and job.events("rewind") == []


@pytest.mark.parametrize("steps", long_or_soak(200, 3000))
def test_noise_in_every_gradient_and_spikes_in_the_data_convict_nobody(start_unsound, steps):
    job = start_unsound(THREE | {"training.steps": steps}, {"noise": True, "garbage": True})
    for step in range(500, steps, 500):  # Each wait has a timeout.
        job.wait_for_step(step)
    job.wait()

    audited = [event["step"] for event in job.events("step") if event.get("audited")]
    spikes = [step for step in audited if step % 200 and step > 1]
    assert len(audited) - len(spikes) == 1 + steps // 200 and len(spikes) >= steps // 150
    assert job.events("job_ended")[0]["faults"] == 0
    assert job.events("warning") == job.events("rewind") == job.events("waiting") == []


@pytest.mark.soak
def test_a_host_that_reaches_the_controller_but_no_peer_is_moved_out(network):
    net = network(hosts=4)
    for host in net.hosts:
        net.start_worker(host)
    settings = THREE | {"training.steps": 100}
    job = net.start_job(settings | {"spare_hosts": 1})
    job.wait_for_replicas([0, 1, 2])
    wait_until(lambda: len(job.events("host_joined")) == 4, "the spare")
    [[broken]] = [e["hosts"] for e in job.events("replica_started") if e["replica"] == 0]

    for peer in set(net.hosts) - {broken}:
        net.run(
            broken, f"ip neigh replace {peer} lladdr 02:00:00:00:00:01 dev fabric nud permanent"
        )
    fault = job.wait_for("fault")
    job.wait_for("step", lambda e: e["time"] > fault["time"] and e["replicas"] == [0, 1, 2])
    job.release().wait()

    assert (job.faults(), fault["host"]) == ([(0, "exception")], broken)
    assert "link to the other replicas is broken" in fault["cause"]
    assert [event["host"] for event in job.events("quarantined")] == [broken]
    assert has_only_clean_steps(job, settings)
