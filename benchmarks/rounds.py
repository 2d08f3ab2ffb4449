"""One round of the protocol with up to the most replicas that a job may have.

The lighthouse and the group's store are real, and so is each client. They send the reports of a job
in mid-run. Each replica would have a host of its own, so one reads the answer and plans, and the
others only get it.
"""

import resource
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from urllib.parse import urlsplit

from torchft.coordination import LighthouseClient, LighthouseServer

from titan_elastic.compat.libc_calls import look_up_no_names
from titan_elastic.ipc import quorum_entries
from titan_elastic.protocol import history, plans
from titan_elastic.protocol.decide import decide
from titan_elastic.protocol.digest import digest
from titan_elastic.protocol.messages import (
    MAX_REPLICAS,
    Contribution,
    ReaderState,
    Report,
    Roster,
    Round,
    SharedSettings,
    StateVersion,
    StreamStatus,
)
from titan_elastic.replica.comm.cross_replica import open_store
from titan_elastic.replica.group_rounds import GroupRounds

SIZES = 16, 256, MAX_REPLICAS
MICROBATCHES = 4
SECRET = "benchmark"
TIMEOUT = timedelta(seconds=300)


class _OnlyGetsTheAnswer(GroupRounds):
    def _read(self, name, outcome, last):
        return Round(None, ())


def reports_of(settings, store_address="10.100.100.100:40000", round_number=100_000):
    size = settings.group_size
    ids = {replica: f"{digest('launch')}.{replica}" for replica in range(size)}
    members, group_name = history.describe_members(ids), f"{digest(list(ids.values()))}-{digest(1)}"
    return [
        Report(
            replica,
            ids[replica],
            round_number=round_number,
            store_address=store_address,
            config_digest=digest("config"),
            roster=Roster(0, size, size),
            term=100,
            term_members=members,
            committed_term=100,
            group_name=group_name,
            state_version=StateVersion(100, 99_999, digest("lineage")),
            checksum=(1 << 48) - 1,
            contributions=(
                Contribution(
                    tuple(settings.units_of(replica, 1)), 65536, 65536, 1e5 / 3, 7 / 3, 9999
                ),
            ),
            streams=(
                StreamStatus(replica, 256, ReaderState.READING, may_move=True),
                StreamStatus((replica - 1) % size, 250),
            ),
            unit_seconds=1.2345,
            saved_step=99_000,
        )
        for replica in range(size)
    ]


def in_the_group(settings, rounds):
    size, store, seconds = settings.group_size, open_store("127.0.0.1"), []
    clients = [(_OnlyGetsTheAnswer if each else GroupRounds)(SECRET, set()) for each in range(size)]
    address = f"127.0.0.1:{store.port}"
    look_up_no_names("libtorch_cpu.")  # As in a job.
    for client in clients:  # A job connects once for each term.
        client._connect(address)
    with ThreadPoolExecutor(size) as threads:
        for number in range(rounds):
            reports = tuple(reports_of(settings, address, number))
            meet = partial(GroupRounds.meet, is_overdue=lambda: False)
            started = time.monotonic()
            round_, *_ = threads.map(meet, clients, [plans.Quorum(reports)] * size, reports)
            assert isinstance(decide(settings, round_), plans.Commit)
            seconds.append(time.monotonic() - started)
    return seconds


def measure_one(size, rounds):
    settings = SharedSettings(size, steps=10**6, units_per_slot=MICROBATCHES, fixed_order=True)
    entries = [quorum_entries.QuorumEntry(report=report) for report in reports_of(settings)]
    packed = [quorum_entries.pack(SECRET, entry) for entry in entries]
    long = round(1000 * TIMEOUT.total_seconds())
    server = LighthouseServer(
        "127.0.0.1:0", size, join_timeout_ms=long, quorum_tick_ms=50, heartbeat_timeout_ms=long
    )
    address = f"http://127.0.0.1:{urlsplit(server.address()).port}"
    clients = [LighthouseClient(address, TIMEOUT) for _ in range(size)]

    def meet(replica):
        name = quorum_entries.participant_name(replica)
        quorum = clients[replica].quorum(name, TIMEOUT, data=packed[replica])
        assert len(quorum.participants) == size
        return None if replica else quorum

    figures = {"at the lighthouse, s": [], "then reading and planning, s": []}
    meeting, planning = figures.values()
    with ThreadPoolExecutor(size) as threads:
        for _ in range(rounds):
            started = time.monotonic()
            quorum, *_ = threads.map(meet, range(size))
            met = time.monotonic()
            reports = [quorum_entries.unpack(SECRET, m.data).report for m in quorum.participants]
            reports.sort(key=lambda report: report.replica)
            plan = decide(settings, Round(quorum.quorum_id, tuple(reports)))
            assert isinstance(plan, plans.Commit)
            meeting.append(met - started)
            planning.append(time.monotonic() - met)
    server.shutdown()
    figures["in the group, with planning, s"] = in_the_group(settings, rounds)
    sizes = [len(data["sealed"]) for data in packed]
    return {"report, bytes": sizes, "answer, MB": [sum(sizes) / 1e6], **figures}


def measure(repeats):
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    return {f"{size} replicas": measure_one(size, repeats + 1) for size in SIZES}
