"""Runs a command on a machine of its own, which a cable joins to another with a resolver and two servers.

Start it as root under `unshare --net --mount`, in a folder that holds cert.pem and key.pem. The names `db` and
`other` are known only to the resolver, and `db` has two addresses. Port 443 of each speaks TLS, and port 444 is
open too.
"""

import ctypes
import os
import socket
import ssl
import subprocess
import sys
import threading

NAMES = {b"db": "198.51.100.2", b"other": "198.51.100.3"}
IPV6 = "2001:db8::2"
A, AAAA = 1, 28
CLONE_NEWNET = 0x40000000


def ip(*commands):
    subprocess.run(["ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def resolve(server):
    while True:
        query, client = server.recvfrom(512)
        question = query[12 : query.index(0, 12) + 5]
        name, kind = question[1:-5], question[-3]
        address = socket.inet_aton(NAMES[name]) if name in NAMES and kind == A else None
        if (name, kind) == (b"db", AAAA):
            address = socket.inet_pton(socket.AF_INET6, IPV6)
        answer = bytes([0xC0, 12, 0, kind, 0, 1, 0, 0, 0, 0, 0, len(address)]) + address if address else b""
        server.sendto(
            query[:2] + b"\x81\x80\0\1\0" + bytes([bool(address), 0, 0, 0, 0]) + question + answer, client
        )


def greet(server):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    while True:
        try:
            with context.wrap_socket(server.accept()[0], server_side=True) as connection:
                connection.sendall(b"hello")
        except OSError:
            pass


libc = ctypes.CDLL(None)
assert os.readlink("/proc/self/ns/mnt") != os.readlink(f"/proc/{os.getppid()}/ns/mnt")
assert libc.unshare(CLONE_NEWNET) == 0
near = os.open("/proc/self/ns/net", os.O_RDONLY)
assert libc.unshare(CLONE_NEWNET) == 0
ip(
    f"link add far type veth peer name near netns /proc/{os.getpid()}/fd/{near}",
    *(f"address add {address}/24 dev far" for address in NAMES.values()),
    f"address add {IPV6}/64 dev far nodad",
    "link set far up",
)
resolver = socket.socket(type=socket.SOCK_DGRAM)
resolver.bind((NAMES[b"db"], 53))
secure, plain = (
    socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True) for port in (443, 444)
)
assert libc.setns(near, CLONE_NEWNET) == 0
ip(
    "address add 198.51.100.1/24 dev near",
    "address add 2001:db8::1/64 dev near nodad",
    "link set near up",
    "link set lo up",
)
with open("resolv.conf", "w") as file:
    file.write(f"nameserver {NAMES[b'db']}\n")
subprocess.run(["mount", "--bind", "resolv.conf", "/etc/resolv.conf"], check=True)
for serve, server in ((resolve, resolver), (greet, secure)):
    threading.Thread(target=serve, args=[server], daemon=True).start()
sys.exit(subprocess.call(sys.argv[1:]))
