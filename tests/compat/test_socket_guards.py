"""The guards still take hold in torch and torchft. They last as long as a process, so each has one.

Monarch's, and all of them in a real job, are in tests/controller/test_strangers.py.
"""

import errno
import socket
import subprocess
import sys

import pytest

from titan_elastic.compat import libc_calls, socket_keys
from titan_elastic.ipc.network import reserve_port

_SERVERS = """
import contextlib, socket
from datetime import timedelta
from torch.distributed import TCPStore
from torchft.coordination import LighthouseServer
from titan_elastic.compat import socket_keys
from titan_elastic.ipc.network import reserve_port
from titan_elastic.replica.comm.cross_replica import open_store
from titan_elastic.replica.quorum_client import LighthouseConnection

socket_keys.use_secret("right")
holder, store = reserve_port("127.0.0.1"), open_store("127.0.0.1")
address = "{}:{}".format(*holder.getsockname())
lighthouse = LighthouseServer(address, 1)
store.set("key", "value")
print(TCPStore("127.0.0.1", store.port, timeout=timedelta(seconds=60)).get("key").decode())
quorum, _ = LighthouseConnection(f"http://{address}", 0).quorum("own", 0, {})
print(*(member.replica_id for member in quorum.participants))

socket_keys.use_secret("wrong")
for port in store.port, holder.getsockname()[1]:
    with socket.socket() as client, contextlib.suppress(TimeoutError):
        socket_keys.add_key(client)
        client.settimeout(0.3)
        client.connect(("127.0.0.1", port))
        print("admitted")
"""


@pytest.mark.long
@pytest.mark.skipif(not socket_keys.is_supported(), reason="this kernel lacks TCP_MD5SIG")
def test_a_store_and_the_lighthouse_take_the_right_secret_and_no_other():
    printed = subprocess.check_output([sys.executable, "-c", _SERVERS], text=True, timeout=300)
    assert printed.split() == ["value", "own"]


def test_a_library_that_cannot_be_guarded_is_an_error():
    with pytest.raises(RuntimeError, match="cannot guard"):
        libc_calls.admit_only("no such library", lambda connection: False)


def test_a_reserved_port_is_not_to_be_had_with_so_reuseaddr_which_any_user_may_set():
    with reserve_port("127.0.0.1") as holder, socket.socket() as other:
        other.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        with pytest.raises(OSError) as refusal:
            other.bind(holder.getsockname())
    assert refusal.value.errno == errno.EADDRINUSE


_LOOK_UP = """
import socket
from titan_elastic.compat import libc_calls, socket_keys
flags, intercept = [], libc_calls._intercept
def watching(library, function, replacement):
    def watched(call, *arguments):
        def note(*passed):
            flags.append(passed[-1])
            return call(*passed)
        return replacement(note if function == "getnameinfo" else call, *arguments)
    intercept(library, function, watched)
libc_calls._intercept = watching
socket_keys.use_secret("any")
from titan_elastic.replica.comm.cross_replica import open_store
open_store("127.0.0.1").set("key", "value")
assert flags and all(each & socket.NI_NUMERICHOST for each in flags), flags
"""


@pytest.mark.long
def test_a_client_of_a_store_asks_for_no_name():
    subprocess.run([sys.executable, "-c", _LOOK_UP], check=True)
