"""Pins a release: runs a commit's own code, and keeps what it wrote in `pins/COMMIT`.

python tests/released/pin.py COMMIT
"""

import json
import re
import shutil
import site
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pinned_runs
import yaml
from pinned_runs import HERE, ROOT, STOP_STEP, TOML, Workspace

DOCUMENTED_VARIABLE = re.compile(
    r"\b(?:TITAN_ELASTIC_[A-Z_]+|TORCHFT_LIGHTHOUSE|CONFIG_FILE|NGPU|LOG_RANK|PYTHON)\b"
)


def write_json(path, value):
    path.write_text(json.dumps(value, indent=1) + "\n")


def local_paths(scratch):
    """Returns this machine's paths, each with the text that replaces it in a log."""
    libraries = [path for path in sys.path if path.endswith("-packages")] + site.getsitepackages()
    return (
        {str(scratch): "/pinned"}
        | dict.fromkeys(libraries, "/site-packages")
        | {
            str(HERE): "/pinned/tests",
            sys.base_prefix + "/lib": "/python/lib",
        }
    )


def pin_interface(space, out):
    interface = json.loads(space.python(HERE / "interface.py"))
    manual = "".join(page.read_text() for page in space.code.glob("docs/*.md"))
    interface["environment"] = sorted(set(DOCUMENTED_VARIABLE.findall(manual)))
    objects = yaml.safe_load_all((space.code / "configs/kubernetes/workers.yaml").read_text())
    [deployment] = [each for each in objects if each["kind"] == "Deployment"]
    [port] = deployment["spec"]["template"]["spec"]["containers"][0]["ports"]
    write_json(out / "interface.json", interface | {"kubernetes_port": port["name"]})


def pin_log(space, out):
    """Keeps the log, and the release's status of it: whole, and as if cut off before its stop."""
    text = (space.run_dir / "events.jsonl").read_text()
    for path, replacement in local_paths(space.folder.parent).items():
        text = text.replace(path, replacement)
    lines = text.splitlines(keepends=True)
    stop = next(at for at, line in enumerate(lines) if '"type": "stopping"' in line)
    copy, statuses = space.folder / "copy", {}
    copy.mkdir()
    for count in stop, len(lines):
        (copy / "events.jsonl").write_text("".join(lines[:count]))
        statuses[count] = json.loads(space.command("status", "copy", "--json"))
    out.mkdir()
    (out / "events.jsonl").write_text(text)
    write_json(out / "status_by_line_count.json", statuses)


def pin_uninterrupted(space, out):
    space.wait_for_exit(space.launch(TOML, "--fault_tolerance.min_replica_size", 3))
    losses = {event["step"]: event["loss"] for event in space.events() if event["type"] == "step"}
    records = {record["step"]: record for record in space.trace()}
    lines = [json.dumps(record | {"loss": losses[step]}) for step, record in records.items()]
    (out / "uninterrupted.jsonl").write_text("\n".join(lines) + "\n")


def pin_drill(space, out):
    two_are_enough = "--fault_tolerance.min_replica_size", 2
    metrics = pinned_runs.drill(space, 1, STOP_STEP, TOML, *two_are_enough, PINNED_STEP_SECONDS=0.1)
    write_json(out / "prometheus.json", metrics)
    name = f"step-{space.events()[-1]['step']}"
    shutil.copytree(space.run_dir / "checkpoint" / name, out / "checkpoint" / name)
    space.wait_for_exit(space.launch(TOML))
    space.trace()  # It checks which code ran.
    pin_log(space, out / "local")


def pin_cluster(space, out):
    pinned_runs.cluster(space)
    space.trace()
    pin_log(space, out / "cluster")


def check_neutral(out, scratch):
    """Fails if a file has a path of this machine, or a JSON file has its host name."""
    host_name = re.compile(rf"\b{re.escape(socket.gethostname())}\b".encode())
    for file in filter(Path.is_file, out.rglob("*")):
        content = file.read_bytes()
        for path in *local_paths(scratch), str(ROOT), str(Path.home()):
            assert path.encode() not in content, f"{file} has {path}"
        # A short name would turn up by chance among the bytes of tensors.
        if file.suffix != ".distcp":
            assert not host_name.search(content), f"{file} has the host name"


def main(commit):
    out = HERE / "pins" / commit
    out.mkdir(parents=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        code = scratch / "code"
        code.mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", code], input=archive, check=True)
        for pin in pin_interface, pin_uninterrupted, pin_drill, pin_cluster:
            with Workspace(scratch / pin.__name__.removeprefix("pin_"), code) as space:
                pin(space, out)
        check_neutral(out, scratch)


if __name__ == "__main__":
    main(*sys.argv[1:])
