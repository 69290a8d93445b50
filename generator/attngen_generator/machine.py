"""What this machine offers a build: cores, memory and GPUs."""

import ctypes
import math
import os
from pathlib import Path
from typing import NamedTuple

import psutil

BYTES_PER_JOB = 1 << 30
_CGROUP = Path("/sys/fs/cgroup")
_COMPUTE_CAPABILITY_ATTRIBUTES = (75, 76)  # major and minor, from cuda.h


class Card(NamedTuple):
    ordinal: int
    name: str
    sm: int


def job_count() -> int:
    cores = min(len(os.sched_getaffinity(0)), _container_cores())
    memory = min(psutil.virtual_memory().available, _container_memory())
    return max(1, int(min(cores, memory // BYTES_PER_JOB)))


def _numbers(*files: str) -> list[int]:
    """The content of some cgroup files; nothing where they are absent or set no limit."""
    try:
        numbers = [int(word) for name in files for word in (_CGROUP / name).read_text().split()]
    except (OSError, ValueError):
        return []
    return numbers if all(number > 0 for number in numbers) else []


def _container_cores() -> float:
    share = _numbers("cpu.max") or _numbers("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return math.ceil(share[0] / share[1]) if share else math.inf


def _container_memory() -> float:
    return min(_numbers("memory.max") or _numbers("memory/memory.limit_in_bytes"), default=math.inf)


def visible_sms() -> set[int]:
    return {card.sm for card in visible_cards()}


def visible_cards() -> list[Card]:
    """Asks the driver, which unlike nvidia-smi heeds CUDA_VISIBLE_DEVICES."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, device, major, minor = (ctypes.c_int() for _ in range(4))
    if driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count)):
        return []
    name = ctypes.create_string_buffer(256)
    cards = []
    for ordinal in range(count.value):
        driver.cuDeviceGet(ctypes.byref(device), ordinal)
        for number, attribute in zip((major, minor), _COMPUTE_CAPABILITY_ATTRIBUTES, strict=True):
            driver.cuDeviceGetAttribute(ctypes.byref(number), attribute, device)
        driver.cuDeviceGetName(name, len(name), device)
        cards.append(Card(ordinal, name.value.decode(), 10 * major.value + minor.value))
    return cards
