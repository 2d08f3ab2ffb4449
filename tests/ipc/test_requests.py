"""The operator's requests reach the controller whatever state the run folder is in."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import wait_until
from run_folders import OBSTACLES, STOP, fill, serving

from titan_elastic.config import ConfigError
from titan_elastic.ipc import requests
from titan_elastic.ipc.operator_messages import Drain, Inject, Stop


def test_requests_and_answers_pass_on_a_full_disk(small_disk):
    def handle(request):
        if request != STOP:
            raise ConfigError("no such host/" + "é" * 500)
        return "stopping"

    requests.open_folder(small_disk, print)
    fill(small_disk)
    with serving(small_disk, handle):
        assert requests.ask(small_disk, STOP) == "stopping"
        with pytest.raises(ConfigError, match="no such host/é"):
            requests.ask(small_disk, Drain("a.b/c"))
    assert list((small_disk / ".requests").iterdir()) == []


def test_junk_among_the_requests_keeps_none_from_being_answered(tmp_path):
    folder = tmp_path / ".requests"
    folder.write_text("not a folder")
    requests.open_folder(tmp_path, print)
    for name, obstruct in OBSTACLES.items():
        obstruct(folder / f"!{name}.request")
    for index, text in enumerate([b"", b"42", b"{}", b"\xff", b"[" * 99_999, b'{"type": 1}']):
        (folder / f"!{index}.request").write_bytes(text)

    with serving(tmp_path, lambda request: type(request).__name__):
        assert requests.ask(tmp_path, STOP) == "Stop"
    requests.open_folder(tmp_path, print)
    assert [path.name for path in folder.iterdir()] == ["!folder.request"]


@pytest.mark.parametrize(
    ("request_now", "as_in_0_1_0"),
    [
        (Stop(without_checkpoint=True), {"type": "stop", "without_checkpoint": True}),
        (Drain("node-b"), {"type": "drain", "host": "node-b"}),
        (Inject("kill"), {"type": "inject", "fault": "kill"}),
    ],
)
def test_a_job_of_release_0_1_0_understands_requests(tmp_path, request_now, as_in_0_1_0):
    folder = tmp_path / ".requests"
    folder.mkdir()
    with ThreadPoolExecutor(1) as threads:
        answer = threads.submit(requests.ask, tmp_path, request_now)
        [path] = wait_until(lambda: list(folder.glob("*.request")), "the request")
        assert json.loads(path.read_text()) == as_in_0_1_0
        path.write_text('{"accepted": true, "text": "done"}')
        path.rename(path.with_suffix(".answer"))
        assert answer.result() == "done"


def test_a_request_of_another_release_is_carried_out_or_refused_by_name(tmp_path):
    folder = tmp_path / ".requests"
    folder.mkdir()
    (folder / "a.request").write_text('{"type": "drain", "host": "node-b", "new_option": 1}')
    (folder / "b.request").write_text('{"type": "hibernate", "hours": 3}')
    requests.serve(tmp_path, lambda request: request.host)

    assert [json.loads((folder / f"{key}.answer").read_text()) for key in "ab"] == [
        {"accepted": True, "text": "node-b"},
        {"accepted": False, "text": "this job's release of titan-elastic cannot hibernate"},
    ]
