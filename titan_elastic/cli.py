"""The `titan-elastic` command, and what `launch` shares with it."""

import argparse
import contextlib
import os
import pkgutil
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from titan_elastic import adapters
from titan_elastic.compat.before_monarch import claim_log_folder, wait_for_monarch_at_exit
from titan_elastic.config import ConfigError, FaultTolerance
from titan_elastic.controller.launchers.base import DEFAULT_PORT
from titan_elastic.ipc import requests
from titan_elastic.ipc.operator_messages import Drain, Inject, Scale
from titan_elastic.job import launch_record, run_folder
from titan_elastic.job.launch_record import LaunchRecord
from titan_elastic.job.spec import JobSource
from titan_elastic.report.nonblocking_output import outlets
from titan_elastic.version import __version__

STOCK_TRAINER = "torchtitan.train:Trainer"

_OWN_FLAGS = "--dry-run", "--leave-on-sigterm", "--requeue"
_RUN_HELP = """\
Trains a TorchTitan job in replica groups that survive each other's failures.

Any TorchTitan flag overrides the file: --training.steps 100. To list them all, put --help after
the file. Without a file, CONFIG_FILE names it. With TorchTitan 0.4, give a recipe in place of the
file: --module MODULE --config FUNCTION."""


@dataclass
class _Section:
    """A config with only our section, from which tyro makes the text of `run --help`."""

    fault_tolerance: FaultTolerance


def split_job(arguments: Sequence[str]) -> tuple[str | None, list[str]]:
    """Returns the TOML's path, or None, and the other arguments.

    The path is the first argument, or TorchTitan's own flag, or CONFIG_FILE.
    """
    if arguments and not arguments[0].startswith("-"):
        return arguments[0], list(arguments[1:])
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--job.config_file", "--job.config-file", dest="path")
    known, flags = parser.parse_known_args(arguments)
    if _names_a_recipe(flags):
        return known.path, flags
    return known.path or os.environ.get("CONFIG_FILE"), flags


def _names_a_recipe(flags: Sequence[str]) -> bool:
    return any(flag.partition("=")[0] == "--module" for flag in flags)


def with_job(arguments: Sequence[str], action: Callable[[JobSource], int]) -> int:
    """Reads the job that the arguments name, and returns the exit code of `action` on it.

    A `ConfigError` is printed and gives the exit code 2.
    """
    path, flags = split_job(arguments)
    try:
        if not (path or _names_a_recipe(flags)):
            raise ConfigError(
                "name the job's TOML file, first or in CONFIG_FILE, or give a recipe's --module "
                "and --config"
            )
        adapters.check_kind_of_job(is_recipe=not path)
        return action(JobSource.read(path, flags) if path else JobSource("", "", flags))
    except ConfigError as error:
        print(f"titan-elastic: {f'{path}: ' if path else ''}{error}", file=sys.stderr)
        return 2


def run(
    arguments: Sequence[str],
    trainer: str = STOCK_TRAINER,
    afterwards: Callable[[Path], None] = lambda run_dir: None,
    script: str = "",
    may_restart: bool = False,
) -> int:
    """Runs `titan-elastic run` with this process as the controller, and returns the exit code.

    `trainer` is "module:Class". `script` is the launch script that trainers import, if any.
    `afterwards` is called with the run folder once a fault-tolerant job has ended. With
    `may_restart`, the process's own command may be run again in its place, with more flags.
    """
    own_flags = [flag in arguments for flag in _OWN_FLAGS]
    arguments = [argument for argument in arguments if argument not in _OWN_FLAGS]
    if arguments[:1] in (["-h"], ["--help"]):
        import tyro

        prog = "titan-elastic run JOB.toml [--dry-run] [--leave-on-sigterm] [--requeue]"
        description = (
            f"{_RUN_HELP} --dry-run prints the layout and starts nothing. With --leave-on-sigterm, "
            "SIGTERM ends only the controller of a job on a cluster, and training goes on. With "
            "--requeue, a job inside an sbatch is requeued if it is preempted or runs out of time."
        )
        tyro.cli(
            _Section, args=["--help"], prog=prog, description=description, use_underscores=True
        )

    def start(job: JobSource) -> int:
        claim_log_folder()
        wait_for_monarch_at_exit()
        from titan_elastic.controller.main import RunOptions, launch
        from titan_elastic.controller.preflight import FlagsNeeded

        try:
            return launch(job, trainer, script, RunOptions(*own_flags), afterwards)
        except FlagsNeeded as needed:
            if not may_restart:
                raise
            os.execve(
                sys.executable, [sys.executable, *sys.orig_argv[1:], *needed.flags], environment
            )

    environment = dict(os.environ)  # Monarch adds to it.
    with outlets():
        return with_job(arguments, start)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="titan-elastic", description="Drop-in fault tolerance for TorchTitan."
    )
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("run", help="train a TorchTitan job; see run --help", add_help=False)
    commands.add_parser("demo", help="train a small Llama, kill a replica and watch it come back")
    purpose = "check versions, devices and network, and try a regroup"
    commands.add_parser(
        "doctor",
        help=purpose,
        usage="titan-elastic doctor [JOB.toml] [--section.key value ...]",
        description=f"{purpose}. With a job, also try its folder and the links between its hosts",
    )
    commands.add_parser("credentials", help="make the TLS credentials and print their folder")
    worker = commands.add_parser("worker", help="lend this host to a controller")
    worker.add_argument("--interface", default="", help="a name, address or subnet to listen on")
    worker.add_argument("--controller", default="", help="or listen on the route to this address")
    worker.add_argument("--port", type=int, default=DEFAULT_PORT, help="0 picks a free one")
    worker.add_argument("--name", default=os.environ.get("SLURMD_NODENAME") or socket.gethostname())
    worker.add_argument("--announce", type=Path, help="write the address to this file")
    worker.add_argument("--once", action="store_true", help="exit after one job")
    worker.add_argument(
        "--grace", type=float, default=30.0, help="the seconds from SIGTERM until it is killed"
    )
    worker.add_argument(
        "--ready-file", type=Path, help="keep this file while the job can count on this host"
    )
    drain = commands.add_parser("drain", help="move a replica off a host, between two steps")
    drain.add_argument("host")
    drain.add_argument("run_dir", type=Path, nargs="?", default="outputs", help="job.dump_folder")

    def add_run_command(name: str, purpose: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=purpose, description=purpose)
        command.add_argument("run_dir", type=Path, help="the job's dump_folder")
        return command

    status = add_run_command("status", "show how a job stands, live or ended")
    status.add_argument("--json", action="store_true", help="print one JSON object")
    status.add_argument("--watch", action="store_true", help="keep on until the job ends")
    report = add_run_command("report", "write one HTML page on a job, live or ended")
    report.add_argument("--output", type=Path, metavar="FILE", help="RUN_DIR/report.html if absent")
    report.add_argument("--compare", type=Path, metavar="OTHER_RUN", help="overlay this run's loss")
    stop = add_run_command("stop", "have a job write a checkpoint and exit, and wait for that")
    stop.add_argument("--without-checkpoint", action="store_true", help="at once, and save nothing")
    add_run_command("checkpoint", "have a job save now and go on, and print the folder")
    export = add_run_command("export", "write a checkpoint's weights as a Hugging Face model")
    export.epilog = (
        "To read another config than the last launch's, add its TOML or recipe and flags."
    )
    export.allow_abbrev = False
    which = export.add_mutually_exclusive_group()
    which.add_argument("--step", type=int, metavar="N", help="the newest if absent")
    which.add_argument("--checkpoint", metavar="NAME", help="one that is set aside, by its name")
    export.add_argument("--output", type=Path, metavar="DIR", required=True)
    inject = add_run_command("inject", "inject a fault into a running job, as a drill")
    inject.add_argument("fault", help="such as kill:replica=1 or freeze:replica=0:rank=3")
    scale = add_run_command("scale", "change the number of replicas of a running job")
    scale.add_argument("replicas", type=int, metavar="N", help="from 1 to the work units in a step")
    scale.add_argument(
        "--host",
        action="append",
        default=[],
        metavar="ADDRESS",
        help="add a host with a running worker, or under SLURM take a drained node back; may be "
        "repeated",
    )
    return parser


def main() -> int:
    """Runs the `titan-elastic` command, and returns its exit code."""
    parser = _parser()
    chosen, rest = parser.parse_known_args()
    if chosen.command == "run":
        return run(rest, may_restart=True)
    try:
        if chosen.command == "demo":
            return run([*adapters.entry_points().demo, *rest], afterwards=_report)
        if chosen.command == "doctor":
            return _doctor(rest)
        if chosen.command == "export":
            wanted = chosen.checkpoint or chosen.step
            return _export(chosen.run_dir.absolute(), wanted, chosen.output.resolve(), rest)
        return _operate(vars(parser.parse_args()))
    except ConfigError as error:
        print(f"titan-elastic: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def _doctor(arguments: Sequence[str]) -> int:
    from titan_elastic.controller.diagnosis import diagnose
    from titan_elastic.doctor.main import main as doctor

    if not arguments:
        return doctor()
    path, flags = split_job(arguments)
    source = JobSource.read(path, flags) if path else JobSource("", "", flags)
    return doctor(partial(diagnose, source))


def _export(run_dir: Path, wanted: int | str | None, output: Path, job: Sequence[str]) -> int:
    def export(launch: LaunchRecord) -> int:
        adapters.check_kind_of_job(launch.source.is_recipe)
        launch.enter()
        pkgutil.resolve_name(adapters.entry_points().export)(launch, run_dir, wanted, output)
        return 0

    if not job:
        return export(launch_record.read(run_dir))
    trainer, script = STOCK_TRAINER, ""
    with contextlib.suppress(ConfigError):  # A launch script may register the model.
        last = launch_record.read(run_dir)
        trainer, script = last.trainer, last.script
    return with_job(job, lambda source: export(LaunchRecord(source, trainer, script)))


def _operate(options: dict[str, Any]) -> int:
    """Runs any command but `run`, `demo`, `doctor` and `export`, and returns its exit code."""
    # Imported on demand: some take seconds, and a trainer under torchrun needs none.
    match options.pop("command"):
        case "worker":
            from titan_elastic.worker import daemon

            with outlets():
                number = daemon.serve(daemon.WorkerOptions(**options))
            if (
                number
            ):  # Kubernetes takes code 0 for a finished task, and systemd 143 for a failure.
                signal.signal(number, signal.SIG_DFL)
                signal.raise_signal(number)
                return 128 + number  # A container's first process is not ended by that.
        case "credentials":
            from titan_elastic.ipc import tls

            print(tls.make_authority())
        case "status":
            from titan_elastic.report.commands import show_status

            show_status(options["run_dir"], options["json"], options["watch"])
        case "checkpoint":
            from titan_elastic.report.commands import save

            print(save(**options))
        case "stop":
            from titan_elastic.report.commands import stop

            return stop(**options)
        case "report":
            _report(**options)
        case "scale":
            scale = Scale(options["replicas"], tuple(options["host"]))
            print(requests.ask(options["run_dir"], scale))
        case "drain":
            print(requests.ask(options["run_dir"], Drain(options["host"])))
        case "inject":
            print(requests.ask(options["run_dir"], Inject(options["fault"])))
    return 0


def _report(run_dir: Path, output: Path | None = None, compare: Path | None = None) -> None:
    from titan_elastic.report.page import write_page

    if not output:
        output = run_dir / "report.html"
        with contextlib.suppress(OSError):
            if output.exists() and not output.is_file():
                run_folder.set_aside(output, print)
    write_page(run_dir, output, compare)
    print(f"the report is in {output}")
