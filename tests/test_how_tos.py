"""Follows each how-to page as a reader would, on fewer steps.

- An `sh` block is run. After the words "second terminal", it runs beside the job that the block
  before has started, once all of that job's replicas train.
- A block after the words "Save this as `NAME`" is written to that file.
- Each line of a `text` block must be in the output of the commands between it and the last one.
  In such a line, `...` stands for any text.
"""

import os
import re
import shutil
import sys
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path

import pytest
from harness import ROOT, Run, wait_until

HOW_TO = ROOT / "docs" / "how-to"

EARLY_KILL = {"150": "8", "65": "5", "64": "4"}
# Or so short a job could end before the replica is back.
AWAITS_THE_REPLICA = {"group_size = 2": "group_size = 2\nmin_replica_size = 2"}
PACED = {"150": "30", "seq_len = 128": "seq_len = 16"}
# For each page, what is replaced both in it and in the TOMLs.
SHORTER = {
    "alerts": EARLY_KILL,
    "batch-policy": EARLY_KILL,
    "change-learning-rate": PACED,
    "cool-down": {"60": "6", "50": "5", "40": "4", "20": "2"},
    "evaluate": {"60": "2", "30": "1"},
    "hugging-face": {"seq_len = 256": "seq_len = 32"},
    "own-data": EARLY_KILL | AWAITS_THE_REPLICA,
    "own-model": EARLY_KILL | AWAITS_THE_REPLICA,
    "own-trainer": EARLY_KILL | AWAITS_THE_REPLICA,
    "resize": PACED,
    "roll-back": {"60": "6", "40": "4", "20": "2"},
    "spikes": {},
}
DOWNLOADS = {"hugging-face"}
HEAVY = {*DOWNLOADS, "batch-policy"}


@dataclass(frozen=True)
class Block:
    language: str
    text: str
    introduction: str

    @property
    def is_beside(self):
        return self.language == "sh" and "second terminal" in self.introduction


def blocks_of(page):
    found = re.findall(r"(.*?)^```(\w*)\n(.*?)^```$", page, re.MULTILINE | re.DOTALL)
    return [Block(language, text, " ".join(before.split())) for before, language, text in found]


def replaced(text, replacements):
    for old, new in replacements.items():
        text = re.sub(rf"\b{re.escape(old)}\b", new, text)
    return text


def lines_not_in(output, expected):
    def pattern(line):
        return ".*".join(map(re.escape, line.split("...")))

    return [line for line in expected.splitlines() if not re.search(pattern(line), output)]


def wait_until_all_train(job, run):
    """Waits for a new step of as many replicas as the job wants."""
    seen = len(run.events("step"))

    def all_train():
        assert job.process.poll() is None, job.console
        new = run.events("step")[seen:]
        return new and len(new[-1]["replicas"]) == run.status()["replicas_wanted"]

    wait_until(all_train, "a step of all replicas")


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=pytest.mark.soak if name in HEAVY else pytest.mark.long)
        for name in sorted(page.stem for page in HOW_TO.glob("*.md"))
    ],
)
def test_the_commands_work_and_print_what_the_page_shows(start, tmp_path, name):
    replacements = SHORTER[name]
    blocks = blocks_of(replaced((HOW_TO / f"{name}.md").read_text(), replacements))
    if any(block.is_beside for block in blocks):
        replacements = replacements | {"titan_elastic.demo": "paced_demo"}
    shutil.copytree(ROOT / "configs", tmp_path / "configs")
    for toml in tmp_path.glob("configs/*.toml"):
        toml.write_text(replaced(toml.read_text(), replacements))
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    if name in DOWNLOADS:
        env["HF_HUB_OFFLINE"] = "0"

    def shell(block, **options):
        command = ["bash", "-euo", "pipefail", "-c", block.text]
        return start(command=command, toml=None, arguments=[], env=env, **options)

    commands = [block for block in blocks if block.language == "sh"]
    following = dict(pairwise(commands))
    job = run = None
    output, checked = "", 0
    for block in blocks:
        is_followed = block in following and following[block].is_beside
        if saved_as := re.search(r"Save this as `(.+?)`", block.introduction):
            (tmp_path / saved_as[1]).write_text(block.text)
        elif block.language == "text":
            assert lines_not_in(output, block.text) == [], output
            output, checked = "", checked + 1
        elif block.is_beside:
            wait_until_all_train(job, run)
            output += shell(block, name="second").wait().console
            if not is_followed:
                output += job.release().wait().console
        elif is_followed:
            job = shell(block, paced=True)
            run = Run(tmp_path / re.search(r"--job.dump_folder (\S+)", block.text)[1])
        elif block.language == "sh":
            output += shell(block).wait().console
    assert checked
