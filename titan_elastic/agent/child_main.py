"""What a child process runs after the fork: it carries out its task, and says how that ended."""

import atexit
import contextlib
import os
import pkgutil
import select
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

import numpy
import torch

from titan_elastic.compat.linux import signal_main_thread
from titan_elastic.ipc.channel import Channel
from titan_elastic.ipc.child_messages import RunLighthouse, TaskDone, TaskRaised, WriteMetrics
from titan_elastic.ipc.fork_messages import ORPHAN_GRACE, Fork
from titan_elastic.job.code import importer
from titan_elastic.job.process_log import AGENT_IS_GONE, log_to
from titan_elastic.replica.heartbeat import starting_up

# Parts of the errors that a rank gets from a collective when another rank has failed first.
_COMMUNICATOR_ERRORS = (
    "gloo/transport",
    "NCCL error",
    "Connection reset by peer",
    "Connection closed by peer",
)
_TRACEBACK_CHARACTERS = 20_000


def seed_anew() -> None:
    """Gives this process random numbers of its own. `random` does so by itself after a fork."""
    torch.default_generator.seed()
    numpy.random.seed()


def end_after_agent(channel: int) -> None:
    """Has this process save and exit once the agent is gone, whether or not its parent is there."""

    def wait_and_end() -> None:
        hang_up = select.poll()
        hang_up.register(channel, select.POLLHUP)  # An agent that only stops sending causes none.
        hang_up.poll()
        AGENT_IS_GONE.set()
        signal_main_thread(os.getpid(), signal.SIGTERM)
        time.sleep(ORPHAN_GRACE)
        os.killpg(os.getpid(), signal.SIGKILL)

    threading.Thread(target=wait_and_end, name="agent watch", daemon=True).start()


def run_task(request: Fork, channel: Channel) -> NoReturn:
    """Calls the entry point with the channel and its first message, and then exits."""
    code = 1
    try:
        with starting_up(channel):
            if request.archive:
                importer.use(request.archive)
            function = pkgutil.resolve_name(request.entry_point)
        if (task := next(iter(channel), None)) is None:  # The agent is gone.
            raise SystemExit(0)
        # A trainer has no log until it has a rank.
        if isinstance(task, RunLighthouse | WriteMetrics):
            log_to(Path(task.log), channel.warn, once=AGENT_IS_GONE)
        function(channel, task)
        channel.send(TaskDone())
        code = 0
        atexit._run_exitfuncs()  # `os._exit` would skip them.
    except SystemExit as request:
        code = request.code if isinstance(request.code, int) else int(bool(request.code))
    except BaseException as error:
        traceback.print_exc()
        channel.send(_describe(error))
    finally:
        # It must not return into the fork server's loop, nor wait for threads in a collective.
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(code)


def _describe(error: BaseException) -> TaskRaised:
    frames, in_torch = traceback.extract_tb(error.__traceback__), os.path.dirname(torch.__file__)
    last_frame = frames[-1]
    caller = [each for each in frames if not each.filename.startswith(in_torch + os.sep)][-1]
    origin, location = (f"{each.filename}:{each.lineno}" for each in (last_frame, caller))
    if isinstance(error, SyntaxError) and error.filename:  # No frame is in that file.
        origin = location = f"{error.filename}:{error.lineno}"
    # The text of a SyntaxError begins with indented lines that quote the source.
    summary = next(each for each in traceback.format_exception_only(error) if each[0] != " ")
    return TaskRaised(
        summary=summary.strip().partition("\n")[0],
        origin=f"{type(error).__name__} at {origin}",
        traceback="".join(traceback.format_exception(error))[-_TRACEBACK_CHARACTERS:],
        is_communicator_error=isinstance(error, torch.distributed.DistError)
        or any(words in str(error) for words in _COMMUNICATOR_ERRORS),
        location=location,
    )
