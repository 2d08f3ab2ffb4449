"""The job's TensorBoard run, after a rewind and on a full disk."""

import os

import pytest
from run_folders import FULL, fill, points

from titan_elastic.services.tensorboard_run import TensorBoardRun, run_name


def test_tensorboard_hides_the_steps_that_a_rewind_undid(tmp_path):
    board = TensorBoardRun(tmp_path / "run", print)
    for step in range(1, 6):
        board.log({"loss": 1.0}, step)
    board.go_back_to(2)
    board.log({"loss": 2.0}, 3)
    board.close()
    assert [(p.step, p.value) for p in points(tmp_path / "run", "loss")] == [(1, 1), (2, 1), (3, 2)]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_tensorboard_warns_once_of_a_full_disk(small_disk):
    warnings = []
    (small_disk / "tb").mkdir()
    os.mkfifo(small_disk / "tb" / "run_name")
    board = TensorBoardRun(
        small_disk / "tb" / run_name(small_disk / "tb", True, print), warnings.append
    )
    board.log({"loss": 1.0}, 1)
    fill(small_disk)
    for step in range(2, 2000):
        board.log({"loss": 1.0}, step)
    board.close()
    [warning] = warnings
    assert FULL in warning
