"""DiLoCo and LocalSGD."""

import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import USER_CODE, saved_weights

STREAMING = {
    "semi_sync_method": "diloco",
    "sync_steps": 6,
    "num_fragments": 2,
    "fragment_sync_delay": 1,
    "fragment_update_alpha": 0.25,
}
SAVING = {"checkpoint.enable": True, "checkpoint.interval": 1000}


@pytest.mark.parametrize(
    "method",
    [
        STREAMING,
        pytest.param({"semi_sync_method": "local_sgd", "sync_steps": 4}, marks=pytest.mark.long),
    ],
    ids=["diloco", "local_sgd"],
)
@pytest.mark.long
def test_without_faults_the_result_is_that_of_torchfts_own_algorithm(start, method):
    settings = method | {"debug.seed": 3, "training.steps": 24}
    options = {"command": [sys.executable, USER_CODE / "stock_semi_sync.py"], "name": "stock"}
    options["env"] = {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
    }
    stock = [
        start(settings | SAVING | {"replica_id": 0}, **options),
        start(settings | {"replica_id": 1}, **options),
    ]
    job = start(settings | SAVING, env=options["env"]).wait()
    for replica in stock:
        replica.wait()

    ours, theirs = (saved_weights(j.folder / "checkpoint" / "step-24") for j in (job, stock[0]))
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=1e-4)


@pytest.mark.long
def test_a_joiner_whose_donor_is_in_the_last_window_does_not_end_the_job_early(start):
    settings = {"semi_sync_method": "local_sgd", "sync_steps": 2, "training.steps": 4}
    job = start(settings | {"min_replica_size": 2, "inject": ["kill:step=3:replica=1"]}).wait()

    assert [event["step"] for event in job.events("healed")] == [0, 2]
    assert job.events("job_ended")[0]["step"] == 4


@pytest.mark.long
def test_rejoining_in_mid_window_and_resuming_keep_one_outer_state(start):
    faults = [
        "kill:step=4:replica=1",
        "nan:step=25:replica=0",
        "kill:step=43:replica=0",
        "kill:step=43:replica=1",
    ]
    settings = STREAMING | SAVING | {"checkpoint.interval": 18, "should_quantize": True}
    settings |= {
        "ranks_per_replica": 2,
        "model.name": "probe_moe",
        "checksum_interval": 1,
        "training.steps": 48,
    }
    job = start(settings | {"inject": faults}).wait()

    # At each sync the replicas compared a checksum of the outer weights and momentum.
    assert job.events("corrupt") == []
    assert job.events("rejoined")[0]["step"] < 36
    assert [event["step"] for event in job.events("restored")] == [36]
    syncs = job.events("step")
    assert syncs[-1]["step"] == 48 and syncs[-1]["loss"] < syncs[0]["loss"] - 1.5
    names = (
        dcp.FileSystemReader(job.folder / "checkpoint" / "step-36")
        .read_metadata()
        .state_dict_metadata
    )
    assert {"outer.weights.norm.weight", "outer.momenta.norm.weight"} <= set(names)
    assert "outer.weights.layers.1.moe.expert_bias" in names
