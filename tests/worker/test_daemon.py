"""What a real worker tells a launch that cannot trust its own view of the run folder."""

import asyncio
import ssl

import pytest
from fake_hosts import job_state
from real_worker import real_worker, run

from titan_elastic.controller import succession
from titan_elastic.ipc import journal
from titan_elastic.ipc.lease import greet
from titan_elastic.ipc.worker_messages import Claim, ClaimAnswer, Unavailable
from titan_elastic.job import epochs, presence
from titan_elastic.version import __version__
from titan_elastic.worker import daemon


def test_a_host_that_does_not_see_the_run_folder_says_so(certificate, tmp_path, monkeypatch):
    monkeypatch.setattr(presence, "_SEEING_SECONDS", 0.2)

    async def claim():
        async with real_worker(certificate, tmp_path) as port:
            lease, _ = await greet("127.0.0.1", port, certificate.context(ssl.Purpose.SERVER_AUTH))
            lease.send(Claim("run", "", 60, __version__, folder="/absent/.controller"))
            return await lease.receive(ClaimAnswer)

    answer = run(claim())
    assert isinstance(answer, Unavailable) and "does not see new names in /absent" in answer.reason


@pytest.mark.parametrize(
    ("launch_id", "lease", "is_controlled"),
    [("run", "held", True), ("run", None, False), ("another", "held", None)],
)
def test_a_job_whose_sign_stands_still_lives_if_its_hosts_say_so(
    certificate, tmp_path, monkeypatch, launch_id, lease, is_controlled
):
    monkeypatch.setattr(epochs, "longest_succession_seconds", lambda _: 0.3)
    monkeypatch.setattr(daemon._Worker, "_running_launch", lambda self: launch_id)
    monkeypatch.setattr(daemon._Worker, "_lease", property(lambda _: lease, lambda *_: None), False)
    folder, state = presence.folder_of(tmp_path), job_state(tmp_path)
    fields = {"version": "1", "command_digest": "", "host": "a", "lighthouse": ""}
    epochs.take(folder, epochs.Epoch(number=1, launch_id="run", **fields))

    async def look():
        async with real_worker(certificate, tmp_path) as port:
            state.hosts["a"] = journal.HostState("a", "", worker=("a", "127.0.0.1", port, ""))
            journal.write(folder, state)
            context = certificate.context(ssl.Purpose.SERVER_AUTH)
            return await succession.find_live_job(state.job, asyncio.Queue(), context)

    _, live = run(look())
    assert (live and live.is_controlled) is is_controlled
