"""The operator's commands and views, on a job that is running."""

import json
import socket
import subprocess
import sys
from urllib.request import ProxyHandler, build_opener

from harness import COMMAND, scalars, wait_until
from prometheus_client.parser import text_string_to_metric_families

# Gives the launcher a terminal, and copies what it shows.
ON_A_TERMINAL = "import os, pty, sys; sys.exit(os.waitstatus_to_exitcode(pty.spawn(sys.argv[1:])))"


def operate(job, command, *arguments, code=0):
    done = subprocess.run(
        [*COMMAND, command, job.folder, *arguments], capture_output=True, text=True
    )
    assert done.returncode == code, done.stderr
    return done.stdout + done.stderr


def scrape(port):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as answer:
        families = text_string_to_metric_families(answer.read().decode())
    return {sample.name: sample.value for family in families for sample in family.samples}


def test_a_drill_shows_in_every_view_and_stop_saves(start):
    with socket.socket() as reserved:  # Bound but not listening, so the job alone may share it.
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        port = reserved.getsockname()[1]
        job = start(
            {
                "job.description": "[bold]drill[/x]",
                "training.steps": 100_000,
                "probe.step_seconds": 0.1,
                "probe.late_replacement": True,
                "metrics.enable_tensorboard": True,
                "prometheus_port": port,
            },
            command=[sys.executable, "-c", ON_A_TERMINAL, *COMMAND, "run"],
            env={"TERM": "xterm", "COLUMNS": "100", "LINES": "40"},
        )
        job.wait_for_step(3)
    status = json.loads(operate(job, "status", "--json"))
    assert (status["state"], status["replicas_alive"], status["faults"]) == ("training", 2, 0)
    assert status["eta_seconds"] > 0
    assert "replica must be a whole number from 0 to 1" in operate(
        job, "inject", "kill:replica=2", code=2
    )

    operate(job, "inject", "exception:replica=0")
    job.wait_for_step(job.wait_for("rejoined")["step"] + 2)
    wait_until(lambda: scrape(port)["titan_elastic_restarts_total"] == 1, "the next scrape")
    assert 0 < scrape(port)["titan_elastic_goodput"] < 1
    stopped = operate(job, "stop")

    first, checkpoint = job.wait().events("checkpoint")
    assert first["step"] == 1
    assert f"stopped at step {checkpoint['step']}." in stopped
    [fault] = json.loads(operate(job, "status", "--json"))["latest_faults"]
    assert (fault["kind"], fault["replicas"], fault["drill"]) == ("user code", [0], True)
    assert 0 < fault["detect_seconds"] < fault["rejoin_seconds"]
    for words in "[bold]drill[/x]", "2 of 2 replicas training", "job's code (drill)":
        assert words in job.console
    assert job.console.rindex("\x1b[?25h") > job.console.rindex("\x1b[?25l")  # The cursor is back.
    curves = {
        key: [value for _, value in scalars(job.folder, f"fault_tolerance/{key}")]
        for key in ("replicas_alive", "restarts", "goodput")
    }
    assert set(curves["replicas_alive"]) == {1, 2}
    assert (curves["restarts"][0], curves["restarts"][-1]) == (0, 1)
    assert 0 < curves["goodput"][-1] < 1
    assert "no job is running" in operate(job, "inject", "kill", code=2)
