"""Reading a job, and refusing one that cannot be trained."""

import dataclasses
import re
import subprocess

import pytest
from harness import COMMAND, ROOT, USER_CODE
from torchtitan.train import Trainer

from titan_elastic import FaultTolerance, adapters
from titan_elastic.adapters.titan import layout, preflight
from titan_elastic.adapters.titan.description import describe_settings, describe_work_units
from titan_elastic.adapters.titan.options import summarize_config
from titan_elastic.adapters.titan_0_2.config import parse
from titan_elastic.adapters.titan_0_2.job import TomlJob
from titan_elastic.config import ConfigError
from titan_elastic.job.spec import JobSource
from titan_elastic.protocol.batches import BatchSchedule

KEYS = [field.name for field in dataclasses.fields(FaultTolerance)]


def read(text, *flags):
    config = parse(JobSource("job.toml", text, list(flags)))
    return config, layout.resolve(TomlJob(config))


def command(*arguments):
    line = [*COMMAND, *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "[fault_tolerance]\ngroupsize = 2",
            "fault_tolerance.groupsize .* Did you mean group_size",
        ),
        ("[fault-tolerance]", "Did you mean fault_tolerance"),
        ("[Training]", "Did you mean training"),
        ("fault_tolerance = true", r"write \[fault_tolerance\]"),
        ("[fault_tolerance", "not valid TOML.*line 1|not valid TOML.*end of document"),
        ('fault_tolerance.group_size = "2"', "group_size is '2', but must be a whole number"),
        ("fault_tolerance.group_size = true", "must be a whole number"),
        ("fault_tolerance.group_size = -1", "must be at least 0"),
        ("fault_tolerance.hang_timeout_seconds = nan", "must be at least 0"),
        ('fault_tolerance.enable = "no"', "must be true or false"),
        ('fault_tolerance.batch_policy = "grow"', "one of 'constant', 'shrink'"),
        ('fault_tolerance.inject = "kill"', "inject is 'kill'"),
        (
            "fault_tolerance.min_replica_size = 3",
            "min_replica_size is 3, above the group_size of 2",
        ),
        ("training.global_batch_size = 24", "must be a multiple of 16"),
        (
            "fault_tolerance.ranks_per_replica = 3\nparallelism.tensor_parallel_degree = 2",
            "multiply to 2, which does not fit a replica of 3",
        ),
        ('model.name = "lama3"', "Did you mean llama3"),
        ("optimizer.early_step_in_backward = true", "early_step_in_backward"),
        ("fault_tolerance.replicas = 3", "a step has only 2 work units"),
        ("fault_tolerance.read_ahead_steps = 3", "must be 0, or at least 8"),
        (
            '[fault_tolerance]\nsemi_sync_method = "local_sgd"\nmax_skipped_batches = 1',
            "max_skipped_batches does not work with semi_sync_method",
        ),
        ("fault_tolerance.batch_ramp = [5, 32]", "must be pairs of whole numbers"),
        ("fault_tolerance.batch_ramp = [[5, 32], [5, 64]]", "its steps must rise"),
        ("fault_tolerance.batch_ramp = [[5, 24]]", "size at step 5 .* multiple of 16"),
        ("fault_tolerance.batch_ramp = [[5, 1.6e9]]", "at most 65,536"),
        ('fault_tolerance.skip_batches = ["9-3"]', "has '9-3', but each entry"),
        ('[fault_tolerance]\nskip_batches = [3]\nbatch_policy = "shrink"', "does not work with"),
        (
            '[fault_tolerance]\nskip_spikes = true\nsemi_sync_method = "diloco"',
            "does not work with",
        ),
        ('job.dump_folder = "s3://bucket/run"', "must be on a disk"),
        (
            '[checkpoint]\nenable = true\nfolder = "s3://b/c"\nlast_save_in_hf = true',
            "to be on a disk",
        ),
        ("fault_tolerance.group_size = 1025", "at most 1024"),
        (
            '[fault_tolerance]\nsemi_sync_method = "local_sgd"\nreplicas = 1',
            "replicas must equal group_size",
        ),
        (
            'fault_tolerance.overlap_exchange = "on"\nparallelism.tensor_parallel_degree = 2',
            '"on" does not work with DDP or tensor parallelism',
        ),
        ('experimental.custom_import = "not_there"', "custom_import.*not_there"),
        ('job.custom_config_module = "not_there"', "custom_config_module.*not_there"),
        (
            '[fault_tolerance]\nsemi_sync_method = "diloco"\nnum_fragments = 2',
            "sync_steps is 5, but must be a multiple",
        ),
    ],
)
def test_an_error_names_the_key_and_the_fix(text, message):
    with pytest.raises(ConfigError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("titan", "torch", "is_recipe", "message"),
    [
        ("0.3.0", "2.13.0", False, r"0\.3\.0 is not supported: pip install torchtitan==0\.2\.2"),
        ("0.4.0", "2.13.0+rocm7.1", True, r"not run on torch 2\.13.*keep that torch, pip install"),
        ("0.4.0", "2.15.0a0", False, r"reads no TOML.*--module M --config F.*torchtitan==0\.2\.2"),
        ("0.2.2+rocm", "2.10.0", True, r"recipe needs TorchTitan 0\.4.*install \./torchtitan-0\.4"),
    ],
)
def test_a_torchtitan_that_cannot_run_the_job_is_refused_with_what_to_install(
    monkeypatch, titan, torch, is_recipe, message
):
    versions = {"torchtitan": titan, "torch": torch}
    monkeypatch.setattr(adapters, "version", versions.get)
    monkeypatch.setattr(adapters, "entry_points", adapters.entry_points.__wrapped__)  # No cache.
    with pytest.raises(ConfigError, match=message):
        adapters.check_kind_of_job(is_recipe)


def test_torchtitan_0_4_is_refused_without_triton(monkeypatch):
    monkeypatch.setattr(adapters, "version", {"torchtitan": "0.4.0", "torch": "2.16.0+cpu"}.get)
    monkeypatch.setattr(adapters, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match=r"0\.4\.0 needs triton.*pip install triton"):
        adapters.entry_points.__wrapped__()


def test_only_the_nodes_of_the_jobs_own_allocation_set_its_size(monkeypatch):
    text = '[fault_tolerance]\nlauncher = "slurm"\ninterface = ["ib0", "eth0"]'
    monkeypatch.setenv("SLURM_JOB_NUM_NODES", "3")
    monkeypatch.setenv("SLURM_JOB_ID", "1")
    config, found = read(text)
    assert (found.replicas, config.fault_tolerance.interface) == (3, "ib0,eth0")
    monkeypatch.delenv("SLURM_JOB_ID")  # As controller.sbatch does.
    with pytest.raises(ConfigError, match=r"set fault_tolerance\.group_size"):
        read(text)


def test_a_missing_tokenizer_and_too_few_gpus_are_named(monkeypatch):
    config, _ = read('model.hf_assets_path = "nowhere"')
    monkeypatch.setattr(preflight, "gpu_count", lambda: 4)
    gpus, tokenizer = preflight.machine_problems(TomlJob(config), gpus_needed=8)
    assert "needs 8 GPUs and 4 are visible" in gpus
    assert "model.hf_assets_path: there is no tokenizer in 'nowhere'" in tokenizer


def test_what_needs_a_gpu_to_mean_anything_is_dropped_with_a_warning(monkeypatch):
    monkeypatch.setattr(layout, "gpu_count", lambda: 0)
    text = 'training.enable_cpu_offload = true\ncheckpoint.async_mode = "async_with_pinned_mem"'
    config, found = read(f"{text}\ncheckpoint.enable = true")
    assert (config.training.enable_cpu_offload, config.checkpoint.async_mode) == (False, "async")
    assert len(found.warnings) == 2


def test_gpus_are_divided_evenly_among_replicas(monkeypatch):
    monkeypatch.setattr(layout, "gpu_count", lambda: 8)
    _, found = read("parallelism.tensor_parallel_degree = 2")
    assert (found.settings.group_size, found.ranks, found.data_ranks) == (2, 4, 2)


@pytest.mark.parametrize(
    ("gpus", "hip", "ranks", "options", "shares"),
    [
        (1, None, 2, {}, True),
        (1, "7.0", 1, {}, True),
        (1, "7.0", 2, {}, False),
        (1, None, 1, {"is_placed": True}, False),
        (3, None, 2, {}, False),
    ],
)
def test_ranks_share_a_gpu_only_if_it_is_the_machines_only_one(
    monkeypatch, gpus, hip, ranks, options, shares
):
    config, _ = read("")
    monkeypatch.setattr(layout, "gpu_count", lambda: gpus)
    monkeypatch.setattr(layout.torch.version, "hip", hip)
    found = layout.resolve(TomlJob(config), ranks, **options)
    assert found.shares_gpu is shares
    assert any("share one GPU" in warning for warning in found.warnings) is shares


def test_a_joiner_must_have_the_same_fp8_type_but_not_the_same_paths(monkeypatch):
    def settings(float8, *flags):
        monkeypatch.setattr(layout, "float8_dtype", lambda device: float8)
        config, found = read('model.converters = ["quantize.linear.float8"]', *flags)
        return summarize_config(TomlJob(config), found, parameters=[], first_batch=None)

    ours, other = settings("e4m3fn"), settings("e4m3fnuz", "--training.dataset_path=/elsewhere")
    assert [key for key in ours if ours[key] != other[key]] == ["the device's FP8 type"]


@pytest.mark.parametrize("flags", [[], ["--debug.deterministic"]])
def test_only_a_deterministic_job_compares_what_changes_the_rounding(monkeypatch, flags):
    def settings(algorithm, gpu):
        monkeypatch.setenv("NCCL_ALGO", algorithm)
        monkeypatch.setattr("titan_elastic.adapters.titan.options.gpu_model", lambda: gpu)
        config, found = read("", *flags)
        return summarize_config(TomlJob(config), found, parameters=[], first_batch=None)

    ours, other = settings("Ring", "MI300X"), settings("Tree", "MI325X")
    differing = [key for key in ours if ours[key] != other[key]]
    assert differing == (["NCCL_ALGO", "the GPU's model"] if flags else [])


def test_a_bom_crlf_and_another_letter_case_change_nothing(tmp_path):
    text = '[model]\nname = "llama3"\nflavor = "8B"\n[fault_tolerance]\nbatch_policy = "shrink"\n'
    saved = re.sub(r'".*"', lambda value: value[0].swapcase(), text).replace("\n", "\r\n")
    path = tmp_path / "job.toml"
    path.write_bytes(saved.encode("utf-8-sig"))
    job = JobSource.read(str(path), [])
    expected = read(text, "--fault_tolerance.process_group", "gloo")
    assert read(job.text, "--fault-tolerance.process-group", "GLOO") == expected


@pytest.mark.parametrize(
    ("flags", "faults"),
    [
        ([], ["kill:step=5"]),
        (["--fault_tolerance.inject", "freeze,nan"], ["freeze", "nan"]),
        (["--fault_tolerance.inject", ""], []),
        (["--fault_tolerance.inject="], []),
    ],
)
def test_a_flag_replaces_the_tomls_drill_and_an_empty_one_clears_it(flags, faults):
    config, _ = read('fault_tolerance.inject = ["kill:step=5"]', *flags)
    assert config.fault_tolerance.inject == faults


def test_torchtitans_own_ft_config_module_keeps_our_keys_and_defaults():
    text = 'job.custom_config_module = "torchtitan.components.ft.config"'
    config, _ = read(text, "--fault_tolerance.sync_steps=7")
    assert vars(config.fault_tolerance) == vars(FaultTolerance(sync_steps=7))


def test_a_custom_module_can_add_keys_to_the_section(tmp_path, monkeypatch):
    (tmp_path / "more_keys.py").write_text(
        "from dataclasses import dataclass, field\n"
        "@dataclass\nclass Section:\n    colour: str = 'red'\n"
        "@dataclass\nclass JobConfig:\n"
        "    fault_tolerance: Section = field(default_factory=Section)\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    config, _ = read('job.custom_config_module = "more_keys"\nfault_tolerance.colour = "blue"')
    assert (config.fault_tolerance.colour, config.fault_tolerance.enable) == ("blue", True)


@pytest.mark.parametrize(
    ("name", "ranks"), [("fp8", 4), ("mi300_slurm", 8), ("mi355_kubernetes", 8)]
)
def test_the_shipped_8b_configs_are_valid_and_can_share_out_a_slot(name, ranks):
    config, found = read((ROOT / "configs" / f"llama3_8b_{name}.toml").read_text())
    assert (config.model.flavor, found.ranks, found.data_ranks) == ("8B", ranks, ranks)
    assert found.settings.units_per_slot == 4 and found.can_overlap


def test_the_command_shows_an_error_with_the_file_and_no_traceback(start, tmp_path):
    path = tmp_path / "job.toml"
    path.write_text("[fault_tolerance]\ngroupsize = 2")
    stderr_only = ["sh", "-c", 'exec "$@" >/dev/null', "sh", *COMMAND, "run"]
    assert start(toml=path, command=stderr_only).wait(code=2).console.splitlines() == [
        f"titan-elastic: {path}: fault_tolerance.groupsize is not a known key. "
        "Did you mean group_size?"
    ]
    assert "cannot read it: No such file" in command("run", USER_CODE / "absent.toml").stderr


class OwnStep(Trainer):
    def train_step(self, data_iterator):
        super().train_step(data_iterator)


@pytest.mark.parametrize(
    ("trainer_class", "units", "cost", "key"),
    [
        (Trainer, 12, "1.33 times", None),
        (OwnStep, 4, "2.00 times", "raise fault_tolerance.group_size"),
    ],
)
def test_a_dry_run_gives_the_cost_of_a_missing_replica(trainer_class, units, cost, key):
    text = "fault_tolerance.group_size = 4\ntraining.global_batch_size = 96"
    job = TomlJob(parse(JobSource("job.toml", text, [])), trainer_class)
    lines = describe_work_units(job, layout.resolve(job))

    assert f"work units: {units} in a step" in lines[0]
    assert cost in lines[1]
    assert [key in line for line in lines[2:]] == ([True] if key else [])


def test_a_ramp_and_gaps_read_the_same_from_a_toml_and_from_flags():
    text = '[fault_tolerance]\nbatch_ramp = [[5, 32], [1e3, 64]]\nskip_batches = ["7 - 9", 12]'
    flags = "--fault_tolerance.batch_ramp 5 32 1000 64 --fault_tolerance.skip_batches 7-9,12"
    expected = BatchSchedule(1, ((5, 2), (1000, 4)), ((7, 9), (12, 12)))
    assert (
        read(text)[1].settings.batches == read("", *flags.split())[1].settings.batches == expected
    )


def test_the_settings_in_the_event_log_keep_no_secret():
    text = 'fault_tolerance.on_event = "curl hunter2"\ntraining.dataset_path = "https://x/?hunter2"'
    shown = describe_settings(TomlJob(read(text)[0]))
    assert "hunter2" not in repr(shown) and shown["fault_tolerance.on_event"].startswith("digest")
    assert (shown["optimizer.lr"], shown["training.steps"]) == ("0.0008", "10000")


def test_help_and_the_manual_give_every_key():
    shown = command("run", "--help").stdout
    manual = (ROOT / "docs" / "configuration.md").read_text()
    assert [key for key in KEYS if f"--fault_tolerance.{key}" not in shown] == []
    section = manual.partition("## Keys")[2].partition("\n## ")[0]
    assert sorted(re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE)) == sorted(KEYS)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("key", "text", "value", "warns"),
    [
        ("training.mixed_precision_reduce", '"bfloat16"', "bfloat16", True),
        ("training.mixed_precision_param", '"float16"', "float16", True),
        ("metrics.enable_tensorboard", "1", True, False),
        ("lr_scheduler.warmup_steps", "2.5", 2, False),
        ("lr_scheduler.total_steps", "1e4", 10_000, False),
        ("activation_checkpoint.selective_ac_option", "2", "2", False),
        ("compile.components", '"model,loss"', ["model", "loss"], False),
        ("checkpoint.interval", "0", 0, False),
    ],
)
def test_values_that_plain_torchtitan_trains_with_are_taken(key, text, value, warns):
    config = parse(JobSource("job.toml", f"{key} = {text}", []))
    section, name = key.split(".")
    assert repr(getattr(getattr(config, section), name)) == repr(value)
    assert any(key in warning for warning in layout.resolve(TomlJob(config)).warnings) is warns
