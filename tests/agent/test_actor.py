"""What the agent gives a trainer, and hears from it before it trains."""

import asyncio
import os

import pytest
from harness import TIMEOUT

from titan_elastic.agent.fork_client import ForkClient
from titan_elastic.agent.processes import _child_environment
from titan_elastic.ipc.child_messages import RankHeartbeat
from titan_elastic.ipc.network import Interface
from titan_elastic.policy.hangs import Heartbeat, Phase


def test_nccl_is_given_the_interfaces_exact_name_unless_the_user_chose():
    assert (
        _child_environment({}, Interface("ib1", ""), on_worker=False)["NCCL_SOCKET_IFNAME"]
        == "=ib1"
    )
    chosen = {"NCCL_SOCKET_IFNAME": "eth"}
    assert (
        _child_environment(chosen, Interface("ib1", ""), on_worker=False)["NCCL_SOCKET_IFNAME"]
        == "eth"
    )


@pytest.mark.processes
def test_a_process_sends_heartbeats_while_it_imports(tmp_path):
    """With GPUs, TorchTitan is imported after the fork, and a cold disk makes that slow."""
    (tmp_path / "never_imported.py").write_text("import threading; threading.Event().wait()")

    async def first_message():
        client = ForkClient(os.environ | {"PYTHONPATH": str(tmp_path)}, str(tmp_path), print)
        child = await client.fork("never_imported:task")
        try:
            return await asyncio.wait_for(anext(child.messages()), TIMEOUT)
        finally:
            await client.close()
            child.close()

    assert asyncio.run(first_message()).message == RankHeartbeat(Heartbeat(Phase.START))
