"""A job that loses a replica has the loss and the gradient norm of plain TorchTitan at each step.

The norm matters because Adam hides a wrong gradient scale from the loss.
"""

import pytest
from harness import scalars

LOSS, NORM = "loss_metrics/global_avg_loss", "grad_norm"


def assert_same_curve(job, plain, tag, steps, factor=1, **tolerance):
    """Our curve is `factor` times the plain job's, and has each step once."""
    ours, theirs = scalars(job.folder, tag), scalars(plain.folder, tag)
    assert [step for step, _ in ours] == list(range(1, steps + 1))
    expected = {step: factor * value for step, value in theirs}
    assert dict(ours) == pytest.approx(expected, **tolerance)


@pytest.mark.parametrize(
    ("replicas", "ranks", "microbatches"),
    [
        pytest.param(2, 2, 2, id="2x2 FSDP with accumulation"),
        pytest.param(3, 1, 1, id="3x1", marks=pytest.mark.long),
    ],
)
def test_a_replica_killed_in_warm_up_rejoins_and_the_run_matches_plain_torchtitan(
    start, tmp_path, replicas, ranks, microbatches
):
    """Promises 1, 3 and 4."""
    common = {"model.flavor": "ledger", "metrics.enable_tensorboard": True, "training.steps": 20}
    norm_factor = 1
    if ranks == 1:
        # TorchTitan's DDP averages gradients that are already divided by the global token count.
        # Adam does not see that factor, as long as clipping and epsilon do not.
        common |= {"training.max_norm": 1e9, "optimizer.eps": 1e-20}
        norm_factor = replicas
    seed = {"checkpoint.enable": True, "checkpoint.create_seed_checkpoint": True}
    start(common | seed, name="seed").wait()
    common |= {
        "checkpoint.enable": True,
        "checkpoint.load_only": True,
        "checkpoint.initial_load_path": tmp_path / "seed" / "checkpoint" / "step-0",
        "training.local_batch_size": 2,
        "training.global_batch_size": 2 * replicas * ranks * microbatches,
    }
    degrees = {
        "parallelism.data_parallel_replicate_degree": replicas,
        "parallelism.data_parallel_shard_degree": ranks,
    }
    plain = start(common | degrees | {"enable": False}, name="plain")
    kill = f"kill:step=4:replica=0:rank={ranks - 1}"
    shape = {"group_size": replicas, "ranks_per_replica": ranks}
    job = start(common | shape | {"inject": [kill], "probe.late_replacement": True}).wait()
    plain.wait()

    assert job.faults() == [(0, "signal")]
    assert job.events("fault")[0]["rank"] == ranks - 1
    assert [e["replica"] for e in job.events("replica_started")] == [*range(replicas), 0]
    assert [event["replica"] for event in job.events("rejoined")] == [0]
    steps = job.events("step")
    assert [event["step"] for event in steps] == list(range(1, 21))
    assert steps[3]["replicas"] == list(range(1, replicas))
    assert steps[-1]["replicas"] == list(range(replicas))
    assert set(job.states()) == {(step, rank) for step in range(1, 21) for rank in range(ranks)}

    assert job.rows() == plain.rows()
    assert_same_curve(job, plain, LOSS, 20, abs=1e-4)
    assert_same_curve(job, plain, NORM, 20, norm_factor, rel=1e-3)
    assert scalars(job.folder, "n_tokens_seen") == scalars(plain.folder, "n_tokens_seen")
    assert job.processes() == []


TENSOR = {"parallelism.tensor_parallel_degree": 2}
PIPELINE = {
    "parallelism.pipeline_parallel_degree": 2,
    "parallelism.pipeline_parallel_schedule": "1F1B",
}
STEPS = 8


def train_both_ways(start, settings):
    """Returns a job of two replicas, of which one is killed, and plain FSDP on as many ranks."""
    common = settings | {"training.steps": STEPS, "metrics.enable_tensorboard": True}
    # On a CPU one seed gives the same first weights however they are sharded.
    common |= {"debug.seed": 1}
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": ""}
    plain = start(common | {"enable": False, "ranks_per_replica": 4}, name="plain", env=on_cpu)
    job = start(common | {"ranks_per_replica": 2, "inject": ["kill:step=4"]}, env=on_cpu)
    assert job.wait().faults() == [(1, "signal")]
    return job, plain.wait()


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param(TENSOR, id="TP"),
        # The probe ignores some labels, and TorchTitan's pipeline does not divide by their number.
        pytest.param(PIPELINE, id="PP"),
    ],
)
def test_model_parallel_replicas_match_plain_torchtitan(start, settings):
    job, plain = train_both_ways(start, settings)
    assert_same_curve(job, plain, LOSS, STEPS, abs=1e-4)
    assert_same_curve(job, plain, NORM, STEPS, rel=1e-3)
