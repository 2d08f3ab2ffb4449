"""A console that nobody reads does not hold the controller up."""

import contextlib
import os
import subprocess
import sys

import pytest
from harness import TIMEOUT, python, wait_until

PRINTING = """
import sys
from titan_elastic.report import nonblocking_output
nonblocking_output._CATCH_UP_SECONDS, nonblocking_output._READER_TIMEOUT = 0.1, float(sys.argv[1])
with nonblocking_output.outlets():
    for number in range(10_000):
        print(number, "." * 1000)
    print("the summary", file=sys.stderr)
    open(sys.argv[2], "w").close()
"""


def test_a_pipe_that_is_read_only_after_the_exit_has_the_last_lines(tmp_path):
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with python(PRINTING, TIMEOUT, tmp_path / "printed", **streams) as process:
        assert process.wait(TIMEOUT) == 0
        text = process.stdout.read().decode()
    assert "left out" in text
    assert text.endswith(f"9999 {'.' * 1000}\nthe summary\n")


@pytest.mark.parametrize("reader", ["late", "absent", "gone"])
def test_a_terminal_is_waited_for_only_while_it_is_read(tmp_path, reader):
    screen, terminal = os.openpty()
    timeout = TIMEOUT if reader != "absent" else 0.1
    process = python(PRINTING, timeout, tmp_path / "printed", stdout=terminal, stderr=terminal)
    os.close(terminal)
    with open(screen, "rb", buffering=0) as screen:
        wait_until((tmp_path / "printed").exists, "all to be printed")
        if reader == "gone":
            screen.close()
        elif reader == "late":
            text = b""
            with contextlib.suppress(OSError):
                while data := screen.read(100):
                    text = text[-100:] + data
            assert text.endswith(b"the summary\r\n")
        assert process.wait(TIMEOUT) == 0


def test_closed_standard_streams_are_not_handed_to_another_file(tmp_path):
    code = """if True:
        import os, sys
        from titan_elastic.report.nonblocking_output import outlets
        with outlets(), open(sys.argv[1], "w"):
            print("lost", flush=True)
            os.write(2, b"lost")
    """
    closing = ["sh", "-c", 'exec "$@" >&- 2>&-', "sh", sys.executable, "-c", code]
    subprocess.run([*closing, tmp_path / "file"], check=True)
    assert (tmp_path / "file").read_text() == ""
