"""Full disks and stuck threads, as the kernel makes them."""

import subprocess
import sys
from contextlib import suppress

import pytest

# It holds the thread until its standard input closes, and lets the thread's parent reap it.
HOLD = """
import ctypes, os, sys, threading
thread, ptrace = int(sys.argv[1]), ctypes.CDLL(None).ptrace
SEIZE, INTERRUPT, ALL_CHILDREN = 0x4206, 0x4207, 0x40000000
if ptrace(SEIZE, thread, None, None) or ptrace(INTERRUPT, thread, None, None):
    sys.exit()
print("held", flush=True)
threading.Thread(target=lambda: (sys.stdin.read(), os._exit(0)), daemon=True).start()
while os.WIFSTOPPED(os.waitpid(thread, ALL_CHILDREN)[1]):
    pass
os._exit(0)
"""


def hold_thread(cluster, thread):
    """Stops one thread, while its process's others go on. Returns the holder, or None."""
    command = [sys.executable, "-c", HOLD, thread]
    holder = cluster.spawn(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    return holder if holder.stdout.readline() else None


class Disk:
    def __init__(self, path, megabytes=64):
        self.path = path
        path.mkdir(parents=True)
        command = ["mount", "-t", "tmpfs", "-o", f"size={megabytes}m", "disk", path]
        if subprocess.run(command, capture_output=True).returncode != 0:
            pytest.skip("mounting a small disk needs root")

    def fill(self):
        with suppress(OSError), (self.path / "filler").open("ab", buffering=0) as filler:
            while True:
                filler.write(bytes(1 << 20))

    def free(self):
        (self.path / "filler").unlink(missing_ok=True)

    def close(self):
        subprocess.run(["umount", "--lazy", self.path], check=True)


def preload(folder, source):
    """The environment in which programs get this C code first."""
    (folder / "preload.c").write_text(source)
    command = ["gcc", "-shared", "-fPIC", "preload.c", "-o", "preload.so", "-lm"]
    subprocess.run(command, cwd=folder, check=True)
    return {"LD_PRELOAD": str(folder / "preload.so")}
