"""The entry of an interim controller, which a host's agent starts when the job has lost its own.

It adopts the job as any controller does, and gives way to the next that the user launches.
"""

import asyncio
import sys
from pathlib import Path

from titan_elastic.compat.before_monarch import wait_for_monarch_at_exit
from titan_elastic.config import ConfigError
from titan_elastic.ipc import tls
from titan_elastic.ipc.agent_messages import Handover
from titan_elastic.ipc.agent_socket import AgentSocket
from titan_elastic.ipc.codec import decode
from titan_elastic.ipc.journal import HostState
from titan_elastic.job.process_log import log_to, print_line


def _main(handover: Handover) -> int:
    wait_for_monarch_at_exit()
    from titan_elastic.controller import succession
    from titan_elastic.controller.host import Host, prepare_monarch, use_tls
    from titan_elastic.controller.run import OnCluster, run_job

    attach, epoch = handover.attach, handover.attach.epoch
    run_dir = Path(handover.launch.journal_dir).parent

    async def adopt(certificate: tls.Certificate) -> int:
        assert epoch
        host = Host(HostState(epoch.host, attach.interface.address))
        host.code = attach.code
        log_to(run_dir / "logs" / "controller.log", host.warn)
        held, state = succession.adopt(run_dir, epoch)
        host.connect(AgentSocket(handover.agent_socket, attach))
        cluster = OnCluster(held, certificate, attach.environment)
        try:
            return await run_job(host, handover.launch, state, cluster)
        finally:
            await host.close()

    with tls.identity(attach.interface.address) as certificate:
        use_tls(certificate, attach.interface)
        prepare_monarch()
        try:
            return asyncio.run(adopt(certificate))
        except (succession.SteppedDown, ConfigError, ConnectionError) as reason:
            print_line(str(reason))
            return succession.STEPPED_DOWN


if __name__ == "__main__":
    sys.exit(_main(decode(sys.stdin.buffer.read(), Handover)))
