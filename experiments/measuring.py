"""Time a call in this process, or a command in a new one."""

import os
import subprocess
import sys
import tempfile
import time
from statistics import median

ENOUGH_SECONDS, MOST_REPEATS = 1.0, 25


def seconds_of(call):
    """The median after a first call, which loads kernels. A long first call counts as it is."""
    times = []
    while sum(times[1:]) < ENOUGH_SECONDS and len(times) <= MOST_REPEATS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
        if times[0] > 5 * ENOUGH_SECONDS:
            return times[0]
    return median(times[1:])


def run_python(*arguments, environment=None):
    """Wall seconds and peak resident megabytes of a new interpreter."""
    command, start = [sys.executable, *map(str, arguments)], time.perf_counter()
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | (environment or {})
        )
        while True:
            # The kernel's own count of a child's peak starts at its parent's size.
            with open(f"/proc/{child.pid}/status") as status:
                peaks = [int(line.split()[1]) for line in status if line.startswith("VmHWM")]
            if peaks:
                (peak,) = peaks
            if child.poll() is not None:
                break
            time.sleep(0.01)
        if child.returncode:
            log.seek(0)
            raise RuntimeError(f"{' '.join(command)} failed: {log.read().decode()}")
    return time.perf_counter() - start, peak / 1024


def run_command(line):
    return run_python("-m", "odel2o", *line.split())
