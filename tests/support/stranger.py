"""Connects to this namespace's listeners of the given processes, as another user with no secret.

Run it as root, with a JSON pair: the ids of all processes, and those of the trainers. It prints why
each listener has refused it.
"""

import json
import os
import re
import select
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

NOBODY = 65534
TIMEOUT = 120


def listeners(pids):
    for kind in "tcp", "udp", "unix":
        listing = subprocess.check_output(["ss", f"--{kind}", "-linpHO"], text=True)
        for line in listing.splitlines():
            if owners := pids.intersection(map(int, re.findall(r"pid=(\d+)", line))):
                address = re.search(r"(?:LISTEN|UNCONN) +\d+ +\d+ +(\S+)", line)[1]
                yield owners, kind, address, "md5keys" in line


def connect_unix(address):
    connection = socket.socket(socket.AF_UNIX)
    connection.settimeout(TIMEOUT)
    connection.connect(re.sub("^@", "\0", address))
    return connection


def try_unix(address, owners_connection):
    try:
        assert connect_unix(address).recv(1) == b""
    except PermissionError:
        return "private folder"
    # The owner's is older and as silent, so it is the user that was refused.
    owners_connection.setblocking(False)
    try:
        return f"the owner was refused too: {owners_connection.recv(1)}"
    except BlockingIOError:
        return "other user"


def try_tcp(address, has_key):
    host, _, port = address.rpartition(":")
    try:
        plain = socket.create_connection((host, int(port)), timeout=1 if has_key else TIMEOUT)
    except TimeoutError:
        return "no key"
    if select.select([plain], [], [], 1)[0]:  # Only a keeper speaks first, with its challenge.
        plain.recv(16)
        plain.sendall((64).to_bytes(4) + bytes(64))
        return "admitted" if plain.recv(1) else "no signature"
    anonymous = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    anonymous.check_hostname, anonymous.verify_mode = False, ssl.CERT_NONE
    # With TLS 1.3 a client is through its handshake before it hears of the refusal.
    with anonymous.wrap_socket(plain) as connection:
        try:
            return "admitted" if connection.recv(1) else "no certificate"
        except (ssl.SSLError, ConnectionError):
            return "no certificate"


def main():
    pids, trainers = map(set, json.loads(sys.argv[1]))
    found = list(listeners(pids))
    own = {address: connect_unix(address) for _, _, address, _ in found if address[0] == "@"}
    socket.getaddrinfo("127.0.0.1", 1)  # Its imports, while this process may read them.
    os.setgroups([])
    os.setgid(NOBODY)
    os.setuid(NOBODY)

    def look(owners, kind, address, has_key):
        if kind == "unix":
            return try_unix(address, own.get(address))
        if kind == "tcp" and trainers.intersection(owners) and not has_key:
            return "collectives"  # They are open, and a visit could disturb them.
        return try_tcp(address, has_key) if kind == "tcp" else kind

    with ThreadPoolExecutor(16) as threads:
        print(json.dumps(list(threads.map(lambda each: look(*each), found))))


if __name__ == "__main__":
    main()
