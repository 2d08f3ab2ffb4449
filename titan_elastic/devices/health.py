"""Asks the vendor's own program whether this host's GPUs are fit to train on. Needs no torch.

A program can be given up on when the driver hangs, and a library call cannot. The `amdsmi`
package can also make torch see no GPU.
"""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from typing import Any

from titan_elastic.devices.masks import Vendor

TIMEOUT = 30.0

_REASON_LENGTH = 200
_NVIDIA_BAD_ARGUMENT = 2
_NVIDIA_NO_DEVICE = 6
_NVIDIA_LOST = re.compile(r"GPU is lost|GPU requires reset")
# The last is for drivers whose --query-gpu does not know row remapping.
_NVIDIA_QUERIES = (
    "index,pstate,ecc.errors.uncorrected.volatile.total,remapped_rows.failure",
    "index,pstate,ecc.errors.uncorrected.volatile.total",
)


class _NoAnswer(Exception):
    pass


def find_tool(vendor: Vendor | None) -> str | None:
    if vendor == "amd":
        rocm = os.path.join(os.environ.get("ROCM_PATH", "/opt/rocm"), "bin")
        return shutil.which("amd-smi") or shutil.which("amd-smi", path=rocm)
    return shutil.which("nvidia-smi") if vendor else None


def problem(vendor: Vendor | None, timeout: float = TIMEOUT) -> str | None:
    """One line on why this host should not be used, or None. `timeout` is for each call made."""
    if not (tool := find_tool(vendor)):
        return None
    check = _amd_problems if vendor == "amd" else _nvidia_problems
    try:
        return "; ".join(check(tool, timeout)) or None
    except _NoAnswer as error:
        return f"{os.path.basename(tool)} {error}"


def _amd_problems(tool: str, timeout: float) -> Iterator[str]:
    code, output, errors = _run([tool, "metric", "--ecc", "--json"], timeout)
    # ROCm 7.0's refuses users outside two groups, even where they may use the GPUs. That says
    # nothing about this host, and would quarantine every host of such a cluster.
    if code and "missing the following required groups" not in _last_line(errors, output):
        raise _failure(code, output, errors)
    for gpu in _amd_records(output):
        ecc = gpu.get("ecc")
        count = ecc.get("total_uncorrectable_count") if isinstance(ecc, dict) else None
        if _positive(count):
            yield f"GPU {gpu.get('gpu', '?')} has uncorrectable ECC errors ({count})"


def _amd_records(output: str) -> Iterator[dict[str, Any]]:
    """ROCm 6 prints a list and ROCm 7 puts it under "gpu_data". Warnings may surround either."""
    for start in re.finditer(r"^[\[{]", output, re.MULTILINE):
        try:
            found, _ = json.JSONDecoder().raw_decode(output, start.start())
        except ValueError:
            continue
        if isinstance(found, dict):
            found = found.get("gpu_data", [found])
        if isinstance(found, list):
            yield from (record for record in found if isinstance(record, dict))


def _nvidia_problems(tool: str, timeout: float) -> Iterator[str]:
    for fields in _NVIDIA_QUERIES:
        code, output, errors = _run(
            [tool, f"--query-gpu={fields}", "--format=csv,noheader"], timeout
        )
        if code != _NVIDIA_BAD_ARGUMENT:
            break
    # A lost GPU has no row, and this line names it.
    if lost := re.search(r"Unable to determine the device handle.*", f"{output}\n{errors}"):
        yield lost[0].strip()[:_REASON_LENGTH]
        return
    found = list(_nvidia_rows(output))
    yield from found
    if code not in (0, _NVIDIA_NO_DEVICE) and not found:
        raise _failure(code, output, errors)


def _nvidia_rows(output: str) -> Iterator[str]:
    for line in output.splitlines():
        index, *values = map(str.strip, line.split(","))
        if not index.isdecimal() or len(values) not in (2, 3):
            continue
        _, errors, *remap_failed = values
        if lost := _NVIDIA_LOST.search(line):
            yield lost[0].replace("GPU", f"GPU {index}")
        elif _positive(errors):
            yield f"GPU {index} has uncorrectable ECC errors ({errors})"
        elif remap_failed in (["Yes"], ["1"]):
            yield f"GPU {index} failed to remap a row of its memory"


def _positive(count: object) -> bool:
    """Both programs print words such as N/A for a count that the GPU does not keep."""
    return bool(re.fullmatch(r"[1-9][0-9]*", str(count)))


def _last_line(*texts: str) -> str:
    """Of the first text that has one."""
    return next((text.strip().splitlines()[-1].strip() for text in texts if text.strip()), "")


def _failure(code: int, output: str, errors: str) -> _NoAnswer:
    # On stdout the reason may be JSON, whose last line is a bracket.
    reason = _last_line(errors, " ".join(output.split()))[:_REASON_LENGTH]
    return _NoAnswer(f"failed with code {code}: {reason or 'no output'}")


def _run(command: list[str], timeout: float) -> tuple[int, str, str]:
    # Not `subprocess.run`: it waits for ever on a process that is stuck in the driver.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as output,
        tempfile.TemporaryFile("w+", errors="replace") as errors,
    ):
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=errors, process_group=0
            )
        except OSError as error:
            raise _NoAnswer(f"cannot be started: {error.strerror}") from None
        try:
            process.wait(timeout)
        except subprocess.TimeoutExpired:
            raise _NoAnswer(f"gave no answer in {timeout:g} s") from None
        finally:
            if process.returncode is None:
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    os.killpg(process.pid, signal.SIGKILL)
                    process.wait(1)
        output.seek(0)
        errors.seek(0)
        return process.returncode, output.read(), errors.read()
