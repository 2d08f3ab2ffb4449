"""The demo, installed outside the checkout. Dependencies come from the tests' own environment."""

import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
from harness import ROOT


def install(folder, requirement):
    venv.create(folder)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    paths = [p for p in sys.path if Path(p).name in ("site-packages", "dist-packages")]
    (site / "dependencies.pth").write_text("\n".join(paths))
    python = folder / "bin" / "python"
    options = ["--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", "--quiet"]
    subprocess.run([python, "-m", "pip", "install", *options, requirement], check=True)
    where = [python, "-c", "import titan_elastic; print(titan_elastic.__file__)"]
    assert subprocess.check_output(where, cwd=folder, text=True).startswith(str(site))
    return folder / "bin" / "titan-elastic"


@pytest.mark.long
def test_the_demo_runs_from_a_wheel_and_from_a_git_url(start, tmp_path):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "titan_elastic", source / "titan_elastic")
    for name in "pyproject.toml", "README.md", "LICENSE", ".gitignore":
        shutil.copy(ROOT / name, source)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"]
    for arguments in ["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "Snapshot"]:
        subprocess.run(["git", *arguments], cwd=source, check=True)
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True)
    [wheel] = tmp_path.glob("*.whl")

    options = {"toml": None, "env": {"PYTHONPATH": ""}}
    from_git = install(tmp_path / "git", f"git+file://{source}")
    from_wheel = install(tmp_path / "wheel", wheel)
    short = {"training.steps": 10, "inject": ["kill:step=5"]}
    assert start(short, "short", command=[from_git, "demo"], **options).wait().faults()
    demo = start({"training.local_batch_size": 3}, command=[from_wheel, "demo"], **options).wait()

    assert "FAULT replica 1, rank 0, after step 64: killed by SIGKILL" in demo.console
    assert "replica 1 is back at step" in demo.console
    *lines, last = demo.console.splitlines()
    assert "finished at step 150 of 150" in lines[-1]
    assert all(line[:2].isdigit() or line[0] == " " for line in lines)
    assert "killed by SIGKILL" in Path(last.removeprefix("the report is in ")).read_text()
    losses = [event["loss"] for event in demo.events("step")]
    assert min(losses[-10:]) < losses[0] / 2
