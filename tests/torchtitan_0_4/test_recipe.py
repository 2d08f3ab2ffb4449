"""Reading a recipe, and refusing one that replicas cannot train."""

import dataclasses
import os
import re
import runpy
import subprocess
from types import SimpleNamespace

import pytest
import torch
import torchtitan
from harness import COMMAND, PROBE, ROOT
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim.ema import EMA
from torchtitan.models.common.moe.moe import BatchWiseLoadBalanceLoss, TokenChoiceTopKRouter
from torchtitan.observability.sdc_replayer import SDCReplayer
from torchtitan_recipes.tests.models.deepseek_v3 import deepseek_v3_debugmodel
from torchtitan_recipes.tests.models.llama3 import llama3_debugmodel
from torchtitan_recipes.tests.models.qwen3 import qwen3_debugmodel

import titan_elastic
from titan_elastic import FaultTolerance, fault_tolerant
from titan_elastic.adapters.titan.description import describe_settings
from titan_elastic.adapters.titan.layout import resolve
from titan_elastic.adapters.titan_0_4 import cpu
from titan_elastic.adapters.titan_0_4.demo import demo
from titan_elastic.adapters.titan_0_4.job import RecipeJob, load
from titan_elastic.adapters.titan_0_4.train_step import _divisors
from titan_elastic.config import ConfigError
from titan_elastic.job.spec import JobSource

pytestmark = pytest.mark.torchtitan_0_4

DEMO = "--module titan_elastic.adapters.titan_0_4.demo --config demo"
MODELS = "torchtitan_recipes.tests.models"


def read(flags):
    job = load(JobSource("", "", flags.split()))
    resolve(job)
    return job


def job_of(config):
    return RecipeJob(fault_tolerant(config), config._owner)


@pytest.mark.parametrize("page", ["spikes", "cool-down", "evaluate"])
def test_the_recipe_of_a_how_to_gives_a_job(page):
    def llama():
        return dataclasses.replace(demo(), checkpointer=CheckpointManager.Config())

    text = (ROOT / "docs" / "how-to" / f"{page}.md").read_text()
    [(source, name)] = re.findall(r"```python\n(def (\w+).*?)```", text, re.DOTALL)
    exec(source, names := {"llama": llama, "os": os, "titan_elastic": titan_elastic})
    job, usual = job_of(names[name]()), job_of(llama())
    resolve(job), resolve(usual)
    assert describe_settings(job) != describe_settings(usual)


def test_flags_override_the_keys_of_the_recipe_and_leave_the_others():
    flags = "--fault_tolerance.batch_policy SHRINK --output-dir there --fault-tolerance.inject=a,b"
    job = read(f"{DEMO} {flags}")
    expected = FaultTolerance(group_size=2, batch_policy="shrink", inject=["a", "b"])
    assert (job.fault_tolerance, job.dump_folder, job.title) == (expected, "there", "demo")
    assert read(f"{DEMO} --fault_tolerance.inject=").fault_tolerance.inject == []


def test_fault_tolerant_keeps_the_config_and_checks_its_keys():
    plain = llama3_debugmodel()
    config = fault_tolerant(fault_tolerant(plain, group_size=3), replicas=2)
    assert config.fault_tolerance == FaultTolerance(group_size=3, replicas=2)
    assert isinstance(config, type(plain)) and config.training is plain.training
    with pytest.raises(ConfigError, match="Did you mean group_size"):
        fault_tolerant(plain, groupsize=3)
    with pytest.raises(ConfigError, match="must be a whole number"):
        fault_tolerant(plain, group_size="3")
    with pytest.raises(ConfigError, match="Launch it with `titan-elastic run`"):
        config.build()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--module absent --config f", "Cannot import config module 'absent'"),
        (f"--module {MODELS}.llama3 --config absent", "Available config functions"),
        (f"{DEMO} --training.steps 3", "no flag --training.steps. Set that in the recipe"),
        (f"{DEMO} --fault_tolerance.groupsize 3", "Did you mean group_size"),
        (f"{DEMO} --fault_tolerance.semi_sync_method diloco", "needs TorchTitan 0.2.2"),
        (f"{DEMO} --comm-backend fake", "does not train"),
    ],
)
def test_an_error_names_the_cause(flags, message):
    with pytest.raises(ConfigError, match=message):
        read(flags)


@pytest.mark.parametrize(
    ("section", "key", "value", "message"),
    [
        ("optim", "ema", EMA.Config(decays=[0.9], offload_to_cpu=True), "ema.offload_to_cpu"),
        ("dataloader", "repeat", False, "dataloader.repeat"),
        ("training", "num_tokens_per_train_step", 16384, "must be a multiple of 32768"),
        ("", "dump_folder", "gs://b", "must be on a disk"),
        ("", "sdc_replayer", SDCReplayer.Config(), "audit_interval in its place"),
    ],
)
def test_what_replicas_cannot_do_is_refused_by_name(section, key, value, message):
    config = llama3_debugmodel()
    config.debug.deterministic = True
    setattr(getattr(config, section, config), key, value)
    with pytest.raises(ConfigError, match=message):
        resolve(job_of(config))


def test_a_load_balancing_loss_over_the_whole_batch_is_refused():
    config = deepseek_v3_debugmodel()
    (_, router, _, _), *_ = config.model.traverse(TokenChoiceTopKRouter.Config)
    router.aux_loss = BatchWiseLoadBalanceLoss.Config(coeff=0.1, num_experts=router.num_experts)
    with pytest.raises(ConfigError, match=r"model\.layers\.1.*BatchWiseLoadBalanceLoss"):
        resolve(job_of(config))


def test_qk_clipping_is_refused():
    """Its module is run by its path, since its package needs torchvision."""
    module = runpy.run_path(f"{torchtitan.__path__[0]}/models/kimi_k2_7/qk_clip.py")
    config = llama3_debugmodel()
    config.model.layers[0].attention.inner_attention = module["QKClipFlexInnerAttention"].Config()
    with pytest.raises(ConfigError, match="QK clipping"):
        resolve(job_of(config))


def test_cuda_graphs_are_turned_off_only_for_replicas():
    job = job_of(llama3_debugmodel())
    job.config.optim.enable_cuda_graph = True
    job.fault_tolerance.enable = False
    assert resolve(job).warnings == [] and not job.config.training.disable_cuda_graphs
    job.fault_tolerance.enable = True
    assert "CUDA graphs are turned off" in resolve(job).warnings[0]
    assert job.config.training.disable_cuda_graphs and not job.config.optim.enable_cuda_graph


def test_tied_weights_keep_the_slots_of_a_deterministic_job_whole():
    """The chunked loss and the embedding each add to their gradient, so a cut would change bits."""
    for recipe, units in (llama3_debugmodel, 2), (qwen3_debugmodel, 1):
        config = recipe()
        config.debug.deterministic = True
        training = config.training
        training.num_tokens_per_train_step = 4 * training.num_tokens_per_microbatch_per_dp_rank
        layout = resolve(job_of(config))
        assert (layout.settings.units_per_slot, layout.can_overlap) == (units, units == 2)


def test_a_joiner_must_have_the_same_model_and_optimizer():
    def settings(change=lambda config: None):
        change(config := llama3_debugmodel())
        return set(job_of(config).compared_settings(has_same_paths=True))

    def change(config):
        config.model.layers.pop()
        config.optim.optimizer.optimizers[0].lr = 1.0

    different = {key for key, _ in settings(change) - settings()}
    assert different == {"the digest of model", "optim.optimizer.optimizers.0.lr"}


def test_only_what_is_trained_makes_another_command():
    def changed(change):
        change(config := llama3_debugmodel())
        before, after = (job_of(each).trained_settings for each in (llama3_debugmodel(), config))
        return {key for key in before if before[key] != after[key]}

    def same_job(config):
        config.training.steps, config.metrics.log_freq = 999, 3
        config.training.disable_cuda_graphs ^= True
        config.checkpointer = CheckpointManager.Config()

    def other_job(config):
        config.optim.optimizer.optimizers[0].lr, config.debug.seed = 1.0, 5
        config.dataloader.shuffle ^= True

    assert changed(same_job) == set()
    assert changed(other_job) == {"optim", "debug.seed", "dataloader"}


def test_messages_name_the_keys_of_0_4_and_leave_paths_alone():
    text = (
        "checkpoint.load_step needs checkpoint.enable = true: /a/checkpoint.b is a checkpoint. No"
    )
    expected = "checkpointer.load_step needs a checkpointer: /a/checkpoint.b is a checkpoint. No"
    assert job_of(llama3_debugmodel()).with_own_key_names(text) == expected


def test_a_toml_is_refused_with_what_to_run():
    done = subprocess.run([*COMMAND, "run", PROBE], capture_output=True, text=True)
    assert done.returncode == 2 and "reads no TOML. Give it a recipe" in done.stderr


def test_the_other_divisors_keep_their_ratio_to_the_main_one():
    counts = {
        "loss_token_counts": torch.tensor([10, 8]),
        "routing_token_counts": torch.tensor([20]),
    }
    losses, routed = _divisors([SimpleNamespace(**counts)] * 2, 1000, ()).values()
    assert (losses.tolist(), routed.tolist()) == ([1000, 800], [2000])
    losses, routed = _divisors([SimpleNamespace(**counts)], 1000, [50, 45, 60]).values()
    assert (losses.tolist(), routed.tolist()) == ([1000, 900], [1200])


def test_the_cpus_attention_stays_within_a_document_and_its_window():
    query, key, value = torch.zeros(5, 2, 4), torch.randn(5, 1, 4), torch.arange(5.0).view(5, 1, 1)
    offsets = torch.tensor([0, 3, 5, 5])
    means, log_sums = cpu.attend_by_document(
        query, key, value, offsets, window_size=(1, 0), return_aux=True
    )
    assert means[:, 1, 0].tolist() == [0, 0.5, 1.5, 3, 3.5]
    assert log_sums[0].exp().tolist() == pytest.approx([1, 2, 2, 1, 2])


def test_the_cpu_multiplies_into_another_dtype():
    cpu.add_kernels()
    ones, total = torch.ones(1, 257, dtype=torch.bfloat16), torch.ones(1, 1)
    assert torch.mm(ones, ones.T, out_dtype=torch.float32).item() == 257
    torch.addmm(total, ones, ones.T, out_dtype=torch.float32, out=total)
    assert total.item() == 258
