"""What the cards of each SM have room for, and whose kernels they run."""

from collections.abc import Iterable
from typing import NamedTuple

MOST_BLOCK_THREADS = 1024
_RESERVED_BYTES = 1024  # of shared memory, by the driver for each block
_SHARED_GRAIN = 128
_WARP_THREADS = 32
# A multiprocessor's registers are split among four schedulers, and dealt to each lane in eights.
_SCHEDULERS, _LANE_REGISTERS, _REGISTER_GRAIN = 4, 512, 8
_TEGRA = (87, 101)  # as in templates/host/table/match.h


class Card(NamedTuple):
    first_cuda: tuple[int, int]  # the oldest release that builds attngen for it
    # Of one multiprocessor:
    shared_kb: int
    threads: int
    blocks: int


CARDS = {
    80: Card((12, 4), 164, 2048, 32),
    86: Card((12, 4), 100, 1536, 16),
    87: Card((12, 4), 164, 1536, 16),
    89: Card((12, 4), 100, 1536, 24),
    90: Card((12, 4), 228, 2048, 32),
    100: Card((12, 8), 228, 2048, 32),
    103: Card((12, 9), 228, 2048, 32),
    120: Card((12, 8), 100, 1536, 24),
    121: Card((12, 9), 100, 1536, 24),
}


def runs_on(kernel_sm: int, card_sm: int) -> bool:
    """A cubin runs on later minor versions too, but never crosses to or from a Tegra."""
    if kernel_sm in _TEGRA or card_sm in _TEGRA:
        return kernel_sm == card_sm
    return kernel_sm // 10 == card_sm // 10 and kernel_sm <= card_sm


def best_sm(built: Iterable[int], card_sm: int) -> int | None:
    """The SM whose kernels a card takes, of those that were built."""
    return max((sm for sm in built if runs_on(sm, card_sm)), default=None)


def served_by(sm: int) -> list[int]:
    return [card_sm for card_sm in CARDS if runs_on(sm, card_sm)]


def shared_limit(sm: int) -> int:
    """The bytes of shared memory that a block may have, on every card that runs this SM's kernels."""
    return 1024 * min(CARDS[card_sm].shared_kb for card_sm in served_by(sm)) - _RESERVED_BYTES


def resident_blocks(sm: int, threads: int, shared_bytes: int, registers: int = 1) -> int:
    """How many blocks a multiprocessor holds at once. `registers` are those of a thread."""
    card, warps = CARDS[sm], _rounded_up(threads, _WARP_THREADS) // _WARP_THREADS
    return min(
        card.blocks,
        card.threads // _WARP_THREADS // warps,
        1024 * card.shared_kb // _rounded_up(shared_bytes + _RESERVED_BYTES, _SHARED_GRAIN),
        _LANE_REGISTERS // _rounded_up(registers, _REGISTER_GRAIN) * _SCHEDULERS // warps,
    )


def _rounded_up(number: int, grain: int) -> int:
    return -(-number // grain) * grain
