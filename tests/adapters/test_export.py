"""`titan-elastic export`, judged by what the transformers library makes of its folders."""

import json
import subprocess
import sys

import pytest
import torch
from differential import VALIDATES
from harness import COMMAND, DETERMINISTIC, HAS_RECIPES, ROOT, job_environment, wait_until

pytestmark = pytest.mark.long

# It exports step 1 at once. At the next it waits until the job has ended, which tests the holds.
HOOK = """
step=$(sed -n 's/.*"type": "checkpoint".*"step": \\([0-9]*\\).*/\\1/p')
[ -z "$step" ] && exit
[ $step = 1 ] || until grep -q job_ended run/events.jsonl; do sleep 0.2; done
$PYTHON -m titan_elastic export run --step $step --output hf/$step
"""
JOB = DETERMINISTIC | VALIDATES | {"validation.steps": 1, "probe.records_validation": True}
if HAS_RECIPES:
    LORA = {"recipe.lora": ["wqkv", "w13", "wo"], "recipe.lr": 3e-2}
else:
    LORA = {"experimental.custom_import": "own_lora", "model.name": "lora_llama"}
    LORA |= {"model.converters": ["own_lora"], "optimizer.lr": 3e-2}


def export(*arguments, code=0):
    command = [*COMMAND, "export", *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=job_environment(), cwd="/")
    assert done.returncode == code, done.stderr
    return done.stderr


def load(folder):
    from transformers import AutoModelForCausalLM

    model, problems = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(problems.values())
    return model.eval()


@torch.no_grad()
def validation_loss(model, folder, step):
    """The loss on the rows that the job has validated that step with. Each ends in a zero."""
    files = (folder / "validated").glob(f"{step}-*")
    tokens = torch.cat([torch.load(file).view(-1, 32) for file in files])
    labels = torch.nn.functional.pad(tokens[:, 1:], (0, 1))
    if HAS_RECIPES:  # There the probe validates with its training loader.
        labels[labels == ord(" ")] = -100
    return float(torch.nn.functional.cross_entropy(model(tokens).logits.mT, labels))


@pytest.mark.all_versions
def test_a_hook_exports_each_checkpoint_of_a_lora_job_with_its_validation_loss(start, tmp_path):
    settings = JOB | LORA | {"training.steps": 12}
    settings |= {"checkpoint.enable": True, "checkpoint.interval": 4, "checkpoint.keep_latest_k": 2}
    job = start(
        settings | {"on_event": HOOK, "ranks_per_replica": 2, "group_size": 1},
        env={"PYTHON": sys.executable},
        hold_after=2,
    )
    wait_until((tmp_path / "hf" / "1").exists, "the first export")
    assert job.events("job_ended") == []
    job.release().wait()

    assert "WARNING" not in job.console.partition("finished at")[2]
    assert sorted(int(each.name) for each in (tmp_path / "hf").iterdir()) == [1, 4, 8, 12]
    validated = {each["step"]: each["loss"] for each in job.events("validation")}
    for step in 1, 4, 8, 12:
        loss = validation_loss(load(tmp_path / "hf" / str(step)), job.folder, step)
        assert loss == pytest.approx(validated[step], abs=1e-4)
    assert list((job.folder / "holds").iterdir()) == []
    assert json.loads((tmp_path / "hf/12/titan_elastic_export.json").read_text())[
        "checkpoint"
    ].endswith("full-12")


@pytest.mark.all_versions
def test_a_tied_qwen_is_exported_from_a_safety_checkpoint_after_its_folder_has_moved(
    start, tmp_path
):
    model = {"experimental.custom_import": "own_lora", "model.name": "tied_qwen"}
    if HAS_RECIPES:
        model = {"model.name": "qwen3:qwen3_debugmodel", "recipe.edit": "probe_recipe:with_yarn"}
    job = start(JOB | model | {"training.steps": 4}).wait()
    [*_, validated] = job.events("validation")
    moved, output = job.folder.rename(tmp_path / "moved"), tmp_path / "hf"
    output.mkdir()
    export(moved, "--output", output)
    assert validation_loss(load(output), moved, 4) == pytest.approx(validated["loss"], abs=1e-4)


def test_weights_that_are_gathered_in_fp8_are_exported_as_they_were_saved(start, tmp_path):
    fp8 = {
        f"quantize.linear.float8.{key}": True
        for key in ("emulate", "enable_fsdp_float8_all_gather")
    }
    settings = fp8 | {"model.converters": ["quantize.linear.float8"], "inject": [""]}
    settings |= {
        "training.steps": 1,
        "training.seq_len": 16,
        "group_size": 1,
        "ranks_per_replica": 2,
    }
    job = start(settings, toml=ROOT / "configs" / "demo.toml").wait()
    export(job.folder, "--output", tmp_path / "hf")

    import torch.distributed.checkpoint as dcp
    import torchao.float8  # noqa: F401

    exported = load(tmp_path / "hf").model.layers[0].mlp.down_proj.weight
    saved = {"layers.0.feed_forward.w2.weight": (weight := torch.zeros_like(exported))}
    dcp.load(saved, checkpoint_id=job.checkpoints / "step-1", no_dist=True)
    assert weight.std() > 1e-3 and exported.equal(weight)
