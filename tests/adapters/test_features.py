"""Whatever TorchTitan trains survives a kill and ends on the clean run's state."""

import os
import signal
import sys

import pytest
import torch
from harness import DETERMINISTIC, SHARED, USER_CODE, clean_run, needs_gpus, needs_shared, scalars

FSDP = {"ranks_per_replica": 2}
FP8 = {
    "model.converters": ["quantize.linear.float8"],
    "quantize.linear.float8.emulate": not torch.cuda.is_available(),
}
FP8_ALL_GATHER = {
    "quantize.linear.float8.enable_fsdp_float8_all_gather": True,
    "quantize.linear.float8.precompute_float8_dynamic_scale_for_fsdp": True,
}
VALIDATION = {
    "validation.enable": True,
    "validation.dataset": "numbered",
    "validation.seq_len": 32,
    "validation.steps": 2,
    "validation.freq": 1,
    "checkpoint.enable": True,  # Saved after validation has left modules gathered.
    "checkpoint.interval": 10,
}
PIPELINE = {
    "parallelism.pipeline_parallel_degree": 2,
    "parallelism.pipeline_parallel_schedule": "1F1B",
}
REPLICATE = {"parallelism.data_parallel_replicate_degree": 2}
TENSOR = {"parallelism.tensor_parallel_degree": 2}
OVERLAPPED_HEAL = {"probe.ballast": True, "validation.freq": 10}
BF16 = {"training.dtype": "bfloat16", "training.mixed_precision_param": "bfloat16"}

# Features that do not interact share a case, to keep the suite short.
LONG = {
    "PP, streaming": PIPELINE | {"probe.streaming": True, "probe.rows": 12},
    "FP8 all-gather, validation": FSDP | FP8 | FP8_ALL_GATHER | VALIDATION | OVERLAPPED_HEAL,
    "TP, own loader": TENSOR | {"probe.own_loader": True},
    "DDP, tied and frozen weights": REPLICATE | {"probe.tie_and_freeze": True},
    "accumulation, loader workers, recomputation, rowwise FP8": FP8
    | {
        "training.global_batch_size": 12,
        "training.dataloader.num_workers": 1,
        "activation_checkpoint.mode": "full",
        "quantize.linear.float8.recipe_name": "rowwise",
    },
    "bf16, compile, profiling": BF16
    | {"compile.enable": True, "compile.backend": "aot_eager"}
    | {"profiling.enable_profiling": True},  # It profiles step 10.
    "Llama 4 MoE": FSDP | {"model.name": "probe_moe"},
    "MoE with PP": PIPELINE | {"model.name": "probe_moe"},
}
HEAVY = {
    "HSDP": REPLICATE | {"ranks_per_replica": 4},
    "FSDP with TP": TENSOR | {"ranks_per_replica": 4},
    "FSDP with PP": PIPELINE | {"ranks_per_replica": 4},
    "inductor": FSDP | {"compile.enable": True},
}
# With the number of ranks that each has.
ON_GPUS = {
    "NCCL": (2, {"process_group": "nccl"}),
    "gloo between GPUs": (2, {"process_group": "gloo"}),
    "real FP8": (2, FP8 | BF16),
    "real FP8 all-gather": (4, FSDP | FP8 | FP8_ALL_GATHER | BF16),
    "CPU offload": (4, FSDP | {"training.enable_cpu_offload": True}),
    "CP": (4, BF16 | {"parallelism.context_parallel_degree": 2}),
    "EP": (4, FSDP | {"model.name": "probe_moe", "parallelism.expert_parallel_degree": 2}),
}


@pytest.mark.parametrize(
    "features",
    [
        *(pytest.param(case, id=name, marks=pytest.mark.long) for name, case in LONG.items()),
        *(pytest.param(case, id=name, marks=pytest.mark.soak) for name, case in HEAVY.items()),
        *(pytest.param(case, id=name, marks=needs_gpus(n)) for name, (n, case) in ON_GPUS.items()),
    ],
)
def test_a_kill_and_a_heal_change_nothing(start, features):
    # With `min_replica_size` at 1 the survivor also takes the lost slot over.
    settings = DETERMINISTIC | {"training.steps": 12} | features
    kill = {"inject": ["kill:step=4:replica=0"], "probe.late_replacement": True}
    job, clean = start(settings | kill).wait(), clean_run(settings)

    assert job.faults() == [(0, "signal")]
    assert job.events("corrupt") == []
    assert [job.events("step")[at]["replicas"] for at in (3, -1)] == [[1], [0, 1]]
    assert job.states() == clean.states()
    losses = [event["loss"] for event in job.events("step")]
    assert losses == [event["loss"] for event in clean.events("step")]
    assert 5 < losses[0] < 7  # About ln(256), so no rank's loss is counted twice or left out.


ALONE = LONG | {"DiLoCo": {"semi_sync_method": "diloco", "sync_steps": 2}}


@pytest.mark.parametrize(
    "features",
    [
        *(pytest.param(case, id=name, marks=pytest.mark.soak) for name, case in ALONE.items()),
        *(pytest.param(case, id=name, marks=needs_gpus(n)) for name, (n, case) in ON_GPUS.items()),
    ],
)
def test_a_kill_and_a_snapshot_change_nothing(start, features):
    settings = DETERMINISTIC | {"training.steps": 40, "group_size": 1} | features
    job = start(settings | {"snapshot_budget_percent": 100}, paced=True)
    job.wait_for("step", lambda event: "snapshot_step" in event)
    os.kill(job.pids(0)[-1], signal.SIGKILL)
    job.release().wait()

    assert [event["from_snapshot"] for event in job.events("restored")] == [True]
    assert job.events("corrupt") == [] and job.checksum() == clean_run(settings).checksum()


@pytest.mark.long
def test_moe_balances_its_experts_as_plain_torchtitan_does(start):
    settings = {"model.name": "probe_moe", "debug.seed": 1, "metrics.enable_tensorboard": True}
    settings |= {"training.steps": 12, "training.global_batch_size": 8}
    plain = start(settings | FSDP | {"enable": False}, name="plain")
    job = start(settings | {"inject": ["kill:step=4"]}).wait()

    tag = "loss_metrics/global_avg_loss"
    expected = dict(scalars(plain.wait().folder, tag))
    assert dict(scalars(job.folder, tag)) == pytest.approx(expected, abs=1e-4)


def test_an_own_trainer_class_is_healed_and_a_finite_data_set_ends_everywhere_at_once(start):
    # The last slot runs out first: 146 rows split as 49, 49 and 48, and a batch is 7.
    finite = {"probe.finite": True, "probe.rows": 146, "training.local_batch_size": 7}
    settings = finite | {"group_size": 3, "min_replica_size": 3, "inject": ["kill:step=3"]}
    job = start(settings, command=[sys.executable, USER_CODE / "own_trainer.py"]).wait()

    assert job.events("job_ended")[0]["step"] == 7
    assert [(job.folder / f"updates-{replica}").read_text() for replica in range(3)] == ["7"] * 3


@pytest.mark.long
def test_a_buffer_that_changes_in_the_forward_pass_is_refused_by_name(start):
    job = start({"probe.batch_norm": True}).wait(code=1)
    assert "changes its buffer running_mean" in job.console
    assert job.events("step") == []


@needs_shared
@pytest.mark.parametrize(
    "name", ["llama3_ft_debug", pytest.param("llama4_debug", marks=pytest.mark.long)]
)
def test_torchtitans_other_debug_configs_train_through_a_kill(start, real_text, name):
    paths = {"model.hf_assets_path": SHARED / "tokenizer", "training.dataset_path": real_text}
    sizes = {"training.seq_len": 8, "training.local_batch_size": 1, "training.steps": 10}
    toml = SHARED / "configs" / f"{name}.toml"
    job = start(paths | sizes | {"inject": ["kill:step=2"]}, toml=None, env={"CONFIG_FILE": toml})

    assert job.wait().faults() == [(1, "signal")]
    assert job.events("job_ended")[0]["step"] == 10
    if name == "llama3_ft_debug" and not torch.cuda.is_available():
        assert 'process_group is "nccl" but there is no GPU; using gloo' in job.console


@needs_shared
def test_the_8b_config_passes_a_dry_run_for_a_cluster_that_is_not_there(start):
    command = [sys.executable, "-m", "titan_elastic", "run", "--dry-run"]
    toml = SHARED / "configs" / "llama3_8b.toml"
    job = start({"group_size": 8}, toml=toml, command=command, env={"NGPU": "8"}).wait()

    assert "8 slots x 8 data ranks x 1 microbatches x 1 rows = 64 rows, 524,288" in job.console
    assert "parameters: 8,030,261,248" in job.console
    # 16 bytes a parameter, over 8 ranks. The lone survivor of 8 keeps one float32 sum waiting.
    assert "device memory of a rank: 16.5 GB (16.1 GB of weights" in job.console
    assert "host memory of a rank: 40.8 GB (4.4 GB at most for finished work" in job.console
    assert "12.0 GB in a replica that is healed of an outdated state" in job.console
    assert "24.1 GB of snapshots while one replica trains alone" in job.console
    assert "a step takes 2.00 times as long" in job.console
    assert "lower training.local_batch_size" in job.console
    assert not job.folder.exists()
