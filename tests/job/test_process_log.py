"""A process's log file survives a full disk and its own deletion."""

import subprocess

import pytest
from harness import python, wait_until
from run_folders import fill

LOGGING = """
import pathlib, sys
from titan_elastic.job.process_log import log_to
log_to(pathlib.Path(sys.argv[1]), print)
for line in sys.stdin:
    print(line * 9000, flush=True)
    print(line, file=sys.stderr)
"""


@pytest.mark.processes
def test_a_process_prints_on_a_full_disk_and_makes_its_deleted_log_again(small_disk):
    log = small_disk / "logs" / "rank.log"
    log.parent.write_text("not a folder")
    fill(small_disk)
    with python(LOGGING, log, stdin=subprocess.PIPE, bufsize=0) as process:
        process.stdin.write(b"lost\n" * 20_000)  # Longer than a pipe, so some has been printed.
        log.parent.rename(small_disk / "gone")
        wait_until(log.exists, "a new log")
        (small_disk / "filler").unlink()
    assert process.returncode == 0
