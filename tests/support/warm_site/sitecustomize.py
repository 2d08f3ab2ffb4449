"""Hands this process's work to `warm_server.py`, if it would begin by importing torch.

Python runs this file at start-up in every process that has this folder on PYTHONPATH. A process
that hands over stays as a proxy for its copy: it passes signals on, takes the copy with it when it
is killed, and ends the way that the copy did.
"""

import os
import sys

WARM_MODULES = ("titan_elastic.agent.fork_server", "titan_elastic.train", "torch.distributed.run")
# The scripts in this folder import TorchTitan.
WARM_SCRIPTS = "user_code"


def open_descriptors():
    listed = map(int, os.listdir("/proc/self/fd"))
    # The listing had a descriptor of its own, which is closed by now.
    return [number for number in listed if os.path.lexists(f"/proc/self/fd/{number}")]


def hand_over(address, command):
    """Returns only if the server declines."""
    import json
    import signal
    import socket

    passed_on = signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1
    ignored = [number for number in passed_on if signal.getsignal(number) == signal.SIG_IGN]
    inherited = open_descriptors()
    request = {
        "python": sys.executable,
        "command": command,
        "path": sys.path,
        "directory": os.getcwd(),
        "environment": dict(os.environ),
        "descriptors": inherited,
        "ignored_signals": ignored,
    }
    lifeline, held_until_exit = os.pipe()
    namespaces = [os.open(f"/proc/self/ns/{kind}", os.O_RDONLY) for kind in ("net", "mnt")]
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(address)
        socket.send_fds(server, [json.dumps(request).encode()], [lifeline, *namespaces, *inherited])
        for descriptor in lifeline, *namespaces:
            os.close(descriptor)
        if not (pid := int(server.recv(32))):
            os.close(held_until_exit)
            return
        for descriptor in inherited:
            if descriptor > 2:
                os.close(descriptor)
        for number in set(passed_on) - set(ignored):
            signal.signal(number, lambda number, _: os.kill(pid, number))
        code = int(server.recv(32))
    if code < 0:
        if code != -signal.SIGKILL:
            signal.signal(-code, signal.SIG_DFL)
        os.kill(os.getpid(), -code)
    os._exit(code)


def main():
    address = os.environ.get("TITAN_ELASTIC_TEST_WARM_SERVER")
    command = sys.orig_argv[1:]
    if command[:1] == ["-u"]:  # The server's output is unbuffered anyway.
        del command[0]
    if not (address and command):
        return
    is_warm_module = command[0] == "-m" and command[1] in WARM_MODULES
    if is_warm_module or os.path.basename(os.path.dirname(command[0])) == WARM_SCRIPTS:
        try:
            hand_over(address, command)
        except Exception as error:  # Python would print one line and run the command as well.
            print(f"The tests' warm server failed: {error!r}", file=sys.stderr)
            os._exit(1)


main()
