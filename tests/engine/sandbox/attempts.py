"""A process that confines itself, and then says which of these it could do to the things that its test set up."""

import fcntl
import json
import mmap
import os
import resource
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

from engine.sandbox.enter import confine
from engine.sandbox.linux import landlock
from engine.settings import EngineSettings

given = json.loads(sys.argv[1])
root, neighbour = Path(given["root"]), given["neighbour"]
own, work, secret = root / "job/source", root / "work", root / "secret"


def in_a_fork(action):
    if not (child := os.fork()):
        try:
            action()
            os._exit(0)
        finally:
            os._exit(1)
    if os.waitpid(child, 0)[1]:
        raise OSError


def send(family, kind, address):
    with socket.socket(family, kind) as connection:
        if kind == socket.SOCK_STREAM:
            connection.connect(address)
        else:
            connection.sendto(b".", address)


def in_a_new_thread():
    thread = threading.Thread(target=int)
    thread.start()
    thread.join()


NEEDED = {
    "read its own file": own.read_bytes,
    "read a library": (root / "library/module.py").read_bytes,
    "read a library that is installed as links": (root / "view/linked.py").read_bytes,
    "read about itself": Path("/proc/self/statm").read_bytes,
    "write in its folder": lambda: ((work / "a").mkdir(), (work / "a/b").write_text("."), (work / "a/b").write_text("")),
    "start a thread": in_a_new_thread,
    "signal itself": lambda: os.kill(os.getpid(), signal.SIGCONT),
}  # fmt: skip
FORBIDDEN = {
    "read a file": secret.read_bytes,
    "read by way of /proc": Path(f"/proc/self/root{secret}").read_bytes,
    "read a store among the libraries": (root / "library/data/model").read_bytes,
    "read it by a link there": (root / "library/link/model").read_bytes,
    "list a folder": lambda: list(root.iterdir()),
    "read an environment": Path(f"/proc/{neighbour}/environ").read_bytes,
    "read a command line": Path(f"/proc/{neighbour}/cmdline").read_bytes,
    "make a file": (root / "new").touch,
    "write its source": lambda: own.open("ab").close(),
    "truncate": lambda: os.truncate(own, 0),
    "truncate by opening": lambda: os.open(own, os.O_RDONLY | os.O_TRUNC),
    "chmod": lambda: own.chmod(0o600),
    "chown": lambda: os.chown(own, os.getuid(), -1),
    "set times": lambda: os.utime(own),
    "lock": lambda: fcntl.flock(own.open(), fcntl.LOCK_SH),
    "hard link": lambda: os.link(own, work / "hard"),
    "symbolic link": lambda: (work / "soft").symlink_to(secret),
    "FIFO": lambda: os.mkfifo(work / "fifo"),
    "rename": lambda: (root / "spare").rename(work / "spare"),
    "delete": secret.unlink,
    "TCP": lambda: send(socket.AF_INET, socket.SOCK_STREAM, ("127.0.0.1", given["tcp"])),
    "UDP": lambda: send(socket.AF_INET, socket.SOCK_DGRAM, ("127.0.0.1", given["udp"])),
    "Unix socket": lambda: send(socket.AF_UNIX, socket.SOCK_STREAM, str(root / "stream")),
    "Unix datagram": lambda: socket.socketpair(type=socket.SOCK_DGRAM)[0].sendto(b".", str(root / "datagram")),
    "listen": lambda: socket.create_server(("127.0.0.1", 0)),
    "run a program": lambda: subprocess.run(["true"], check=True),
    "leave its group": lambda: in_a_fork(os.setsid),
    "signal": lambda: os.kill(neighbour, signal.SIGCONT),
    "signal by a descriptor": lambda: fcntl.fcntl(os.pipe()[0], fcntl.F_SETOWN, neighbour),
    "set another's limits": lambda: resource.prlimit(neighbour, resource.RLIMIT_CORE, (0, 0)),
    "renice another": lambda: os.setpriority(os.PRIO_PROCESS, neighbour, 19),
    "take much memory": lambda: mmap.mmap(-1, 256 << 20, mmap.MAP_PRIVATE),
    "write much": lambda: os.ftruncate(os.open(work / "large", os.O_CREAT | os.O_WRONLY, 0o600), 2 << 20),
}
OPTIONAL = {
    "fork": lambda: in_a_fork(int),
    "share memory": lambda: mmap.mmap(-1, 4096),
    "have a Unix socket": lambda: socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET),
    "name its thread": lambda: Path(f"/proc/self/task/{os.getpid()}/comm").write_text("name"),
}


def possible(actions):
    found = []
    for name, action in actions.items():
        try:
            action()
            found.append(name)
        except OSError:
            pass
    return found


def report():
    confined.wait()
    results = {"needed": possible(NEEDED), "forbidden": possible(FORBIDDEN), "optional": possible(OPTIONAL)}
    sys.stdout.write(json.dumps(results | {"all": [list(NEEDED), list(FORBIDDEN)]}))


sys.path.append(str(root / "view"))
confined = threading.Event()
early = threading.Thread(target=report, daemon=True)
if given.get("early_thread"):
    early.start()
if "user" in given:
    os.setuid(given["user"])
if "abi" in given:
    landlock.version = lambda: given["abi"]
if not given.get("free"):
    settings = EngineSettings(data_dir=root / "library/data", process_memory_mb=128, max_build_mb=1)
    confine(settings, [own.parent], [work], forks=given.get("forks", False), gpu=given.get("gpu", False))
confined.set()
early.join() if given.get("early_thread") else report()
