"""What an export does with wrong input, in this process and on an untrained Llama."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from harness import ROOT
from safetensors.torch import load_file
from torchtitan.models.llama3.model.state_dict_adapter import Llama3StateDictAdapter

from titan_elastic.adapters.titan.export import weights
from titan_elastic.adapters.titan.export.main import export
from titan_elastic.adapters.titan_0_2.job import load
from titan_elastic.cli import STOCK_TRAINER
from titan_elastic.config import ConfigError
from titan_elastic.job.checkpoint_index import MANIFEST, CheckpointManifest
from titan_elastic.job.launch_record import LaunchRecord
from titan_elastic.job.spec import JobSource

SOURCE = JobSource.read(str(ROOT / "configs" / "demo.toml"), ["--checkpoint.enable"])


@pytest.fixture
def save(tmp_path):
    def save(step, **more):
        folder = tmp_path / "checkpoint" / f"step-{step}"
        dcp.save(load(SOURCE).build_model().state_dict() | more, checkpoint_id=folder, no_dist=True)
        return folder

    return save


@pytest.fixture
def run(tmp_path):
    def run(wanted=None):
        export(LaunchRecord(SOURCE, STOCK_TRAINER, ""), tmp_path, wanted, tmp_path / "hf")
        return tmp_path / "hf"

    return run


def test_an_export_replaces_only_an_earlier_one_and_keeps_what_was_put_beside_it(
    save, run, monkeypatch
):
    save(5)
    with monkeypatch.context() as patch:
        patch.setattr(weights, "_PARAMETERS_IN_A_FILE", 100_000)
        output = run()
    files = json.loads((output / "model.safetensors.index.json").read_text())["weight_map"]
    in_parts = {key: load_file(output / name)[key] for key, name in files.items()}
    assert len({*files.values()}) == 3
    (output / "scores").touch()

    run("step-5")
    torch.testing.assert_close(load_file(output / "model.safetensors"), in_parts, rtol=0, atol=0)
    assert sorted(each.stem for each in output.iterdir()) == [
        "config",
        "model",
        "scores",
        "titan_elastic_export",
    ]
    (output / "titan_elastic_export.json").unlink()
    with pytest.raises(ConfigError, match="is not empty, and is no earlier export"):
        run()


def test_no_export_is_made_that_could_be_wrong(save, run, tmp_path, monkeypatch):
    save(1, **{"layers.0.attention.wq.lora": torch.ones(2)})
    save(2, **{"norm.weight": torch.ones(2)})
    (save(3) / "__0_0.distcp").write_text("")
    manifest = CheckpointManifest(4, command={"model.flavor": "another"})
    (save(4) / MANIFEST).write_text(manifest.as_json())
    save(5)
    to_hf = Llama3StateDictAdapter.to_hf
    monkeypatch.setattr(
        Llama3StateDictAdapter,
        "to_hf",
        lambda self, tensors: to_hf(
            self, {k: v for k, v in tensors.items() if "1.attention.wo" not in k}
        ),
    )
    refusals = {
        1: "has layers.0.attention.wq.lora, which the job's config does not build",
        2: "lacks the model's norm.weight",
        3: "is damaged",
        4: "differs in model.flavor",
        5: "leaves out layers.1.attention.wo.weight",
        6: "no checkpoint of step 6 .* It has step-5, step-4",
    }
    for step, words in refusals.items():
        with pytest.raises(ConfigError, match=words):
            run(step)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["checkpoint", "holds"]


def test_a_model_with_a_forward_of_its_own_needs_a_config_that_fits(
    save, run, tmp_path, monkeypatch
):
    save(1)
    monkeypatch.setattr("titan_elastic.adapters.titan_0_2.demo.PacedLlama.forward", lambda: None)
    monkeypatch.chdir(tmp_path)
    (assets := Path(load(SOURCE).hf_assets_path)).mkdir(parents=True)
    with pytest.raises(ConfigError, match=r'{"model_type": "llama"} is enough'):
        run()
    (assets / "config.json").write_text('{"model_type": "granite", "num_hidden_layers": 5}')
    with pytest.raises(ConfigError, match="differs in num_hidden_layers"):
        run()
    for family, width in ("granite", None), ("llama", 128):
        (assets / "config.json").write_text(json.dumps({"model_type": family}))
        config = json.loads((run() / "config.json").read_text())
        assert (config["model_type"], config.get("hidden_size")) == (family, width)
