"""What the agent gives a trainer, and hears from it before it trains."""

import asyncio
import os

import pytest
from harness import TIMEOUT

from titan_elastic.agent.actor import _trainer_environment
from titan_elastic.agent.fork_client import ForkClient


def test_nccl_is_given_the_interfaces_exact_name_unless_the_user_chose():
    assert _trainer_environment({}, "ib1", remote=False)["NCCL_SOCKET_IFNAME"] == "=ib1"
    chosen = {"NCCL_SOCKET_IFNAME": "eth"}
    assert _trainer_environment(chosen, "ib1", remote=False)["NCCL_SOCKET_IFNAME"] == "eth"


@pytest.mark.processes
def test_a_process_sends_pulses_while_it_imports(tmp_path):
    """With GPUs, TorchTitan is imported after the fork, and a cold disk makes that slow."""
    (tmp_path / "never_imported.py").write_text("import threading; threading.Event().wait()")

    async def first_message():
        nursery = ForkClient(os.environ | {"PYTHONPATH": str(tmp_path)}, str(tmp_path))
        child = await nursery.fork("never_imported:task")
        try:
            return await asyncio.wait_for(anext(child.messages()), TIMEOUT)
        finally:
            await nursery.close()
            child.close()

    assert asyncio.run(first_message()) == {"type": "pulse", "phase": "start-up"}
