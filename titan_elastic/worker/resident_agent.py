"""The worker's handle on its host's agent, `agent/resident.py`."""

import contextlib
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from titan_elastic.ipc.codec import encode
from titan_elastic.ipc.worker_messages import LeaseBegan, LeaseEnded

_RESIDENT = "titan_elastic.agent.resident"
# A socket's whole path may have only 107 bytes.
_LONGEST_FOLDER = 70


class ResidentAgent:
    """Starts the agent for one launch. It exits by itself, or after `close`."""

    def __init__(self, launch_id: str) -> None:
        self.launch_id = launch_id
        # Only this user can enter the folder, and whoever reaches the socket can run code here.
        is_too_long = len(tempfile.gettempdir().encode()) > _LONGEST_FOLDER
        self._folder = tempfile.TemporaryDirectory(
            prefix="titan-elastic-", dir="/tmp" if is_too_long else None
        )
        self.socket_path = str(Path(self._folder.name, "agent"))
        with socket.create_server(self.socket_path, family=socket.AF_UNIX) as listener:
            self._process = subprocess.Popen(
                [sys.executable, "-m", _RESIDENT, str(listener.fileno())],
                stdin=subprocess.PIPE,
                bufsize=0,
                pass_fds=[listener.fileno()],
                start_new_session=True,  # Ctrl-C is for the worker alone.
            )

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def tell(self, message: LeaseBegan | LeaseEnded) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):
            self._process.stdin.write(encode(message))

    def close(self) -> None:
        """Has the agent exit, and so its trainers save and exit."""
        assert self._process.stdin
        self._process.stdin.close()
        self._folder.cleanup()
