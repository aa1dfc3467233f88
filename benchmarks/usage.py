"""What a device's processes use between them, as the kernel counts it."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from environments import CACHE
from loopback import family

MAPPING = re.compile(r"^\S+-\S+ \S+ \S+ \S+ \d+ *(.*)\n(?:.*\n)*?Rss: +(\d+) kB\nPss: +(\d+) kB", re.MULTILINE)


def cpu_seconds(device: psutil.Process) -> float:
    """User and system time of all threads, with that of children that have ended."""
    while True:
        # A child that ends between the listing and the reading would be missed, or counted twice.
        with suppress(psutil.NoSuchProcess):
            members = family(device)
            seconds = sum(sum(member.cpu_times()[:4]) for member in members)
            if members == family(device):
                return seconds


def memory_mib(device: psutil.Process) -> float:
    """PSS, as if the device were alone on its machine.

    The device has an environment to itself, but shares Python and the system's libraries with the other processes
    here. Each such file is therefore counted in full, once: at its largest resident size among the device's processes.
    """
    own, system = 0, Counter[str]()
    for member in family(device):
        resident = Counter[str]()
        with suppress(OSError):
            for path, rss, pss in MAPPING.findall(Path(f"/proc/{member.pid}/smaps").read_text()):
                if path.startswith("/") and not path.startswith(str(CACHE)):
                    resident[path] += int(rss)
                else:
                    own += int(pss)
        system |= resident
    return (own + system.total()) / 1024
