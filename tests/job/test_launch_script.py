"""What a user's launch script registers is known to every process that reads the job."""

import shutil
import subprocess
import sys

import pytest
from harness import ROOT, USER_CODE, scalars

from titan_elastic.config import ConfigError
from titan_elastic.job import launch_script

OPTIONS = {"toml": ROOT / "configs" / "demo.toml", "env": {"PYTHONPATH": ""}}
SETTINGS = {
    "job.custom_config_module": "train",
    "notes.author": "me",
    "model.name": "mine",
    "model.flavor": "tiny",
    "training.dataset": "my_text",
    "training.steps": 6,
    "training.seq_len": 16,
    "metrics.log_freq": 1,
    "min_replica_size": 2,
    "inject": ["kill:step=3:replica=1"],
}


@pytest.fixture(autouse=True)
def forget_scripts():
    yield
    for name in "my-job", "job", "_launch_script":
        sys.modules.pop(name, None)


@pytest.fixture
def script(tmp_path):
    (tmp_path / "train.py").write_text("raise RuntimeError('This only has the same name.')")
    (tmp_path / "project").mkdir()
    return shutil.copy(USER_CODE / "registering.py", tmp_path / "project" / "train.py")


@pytest.mark.long
def test_its_model_data_and_config_train_through_a_kill(start, script):
    settings = SETTINGS | {"metrics.enable_tensorboard": True}
    job = start(settings, command=[sys.executable, script], **OPTIONS).wait()

    assert job.faults() == [(1, "signal")]
    losses = scalars(job.folder, "loss_metrics/global_avg_loss")
    assert [step for step, _ in losses] == [1, 2, 3, 4, 5, 6]


@pytest.mark.long
def test_a_dry_run_knows_the_model_of_a_script_that_runs_as_a_module(start, script):
    settings = SETTINGS | {"job.custom_config_module": "project.train"}
    command = [sys.executable, "-m", "project.train", "--dry-run"]
    job = start(settings, command=command, **OPTIONS).wait()
    assert "model: mine tiny, 6 steps" in job.console


@pytest.mark.long
def test_torchrun_does_not_run_the_script_again_for_its_config(start, script):
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    job = start(SETTINGS, command=[*torchrun, script], **OPTIONS).wait()
    assert "Training completed" in job.console


@pytest.mark.long
def test_the_workers_of_a_cluster_import_the_script(start, script, network):
    net = network(hosts=2)
    for host in net.hosts:
        net.start_worker(host)
    cluster = {"launcher": "hosts", "hosts": net.hosts, "interface": "fabric"}
    command = [*net.inside("hub"), sys.executable, script]
    job = start(SETTINGS | cluster, command=command, toml=OPTIONS["toml"], env=net.environment)
    assert job.wait().events("job_ended")[0]["step"] == 6


@pytest.mark.parametrize("name", ["my-job.py", "job.v2.py", "job", "json.py"])
def test_a_script_may_have_any_file_name(tmp_path, name):
    json = sys.modules["json"]
    (tmp_path / name).write_text("class Mine: steps = 3")
    assert launch_script.load(str(tmp_path / name), "__main__:Mine").steps == 3
    assert sys.modules["json"] is json


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "is missing. Every host needs it"),
        ("import titan_elastic; titan_elastic.launch(object)", "Put that call under"),
        ("import sys; sys.exit(2)", "exits when it is imported"),
        ("import not_installed", "No module named 'not_installed'. Install it"),
        ("if __name__ == '__main__':\n  class Mine: ...", "define Mine at the top level"),
    ],
)
def test_a_script_that_trainers_cannot_import_is_refused(tmp_path, text, complaint):
    if text:
        (tmp_path / "job.py").write_text(text)
    with pytest.raises(ConfigError, match=complaint):
        launch_script.load(str(tmp_path / "job.py"), "__main__:Mine")


@pytest.mark.parametrize(
    ("ending", "is_imported"),
    [("main()", False), ("if __name__ == '__main__':\n    main()", True)],
    ids=["unguarded", "guarded"],
)
def test_a_script_that_would_run_again_is_not_imported(tmp_path, ending, is_imported):
    (tmp_path / "job.py").write_text(
        "import titan_elastic\n"
        "titan_elastic.cli.run = lambda arguments, trainer, script: print(bool(script))\n"
        f"def main(): titan_elastic.launch(dict)\n{ending}\n"
    )
    said = subprocess.check_output([sys.executable, tmp_path / "job.py"], text=True)
    assert said == f"{is_imported}\n"


def test_a_host_needs_no_script_that_only_names_an_installed_class():
    assert launch_script.load("/elsewhere/job.py", "builtins:dict") is dict
