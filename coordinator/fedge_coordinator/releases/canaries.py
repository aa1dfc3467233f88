"""Chooses a rollout's canaries, when the operator names none."""

from collections import Counter
from collections.abc import Collection, Iterable
from zlib import crc32

from fedge_coordinator.records import Device
from fedge_core.messages import Condition

SHARE, FEWEST, MOST_AT_FIRST = 0.05, 3, 20
MOST = 80  # once the group has been doubled for lack of evidence


def chosen(
    boards: Iterable[tuple[Device, Condition]],
    already: Collection[str],
    taught: Collection[str],
    holdout: Collection[str],
    size: int,
    seed: int,
) -> list[str]:
    """Boards to add to those `already` chosen: with labels if possible, and from as many domains as possible.

    A board must be able to fetch `size` bytes now. Held-out domains take no part in a choice while any other can.
    """
    able = [(device, how) for device, how in boards if not how.resting and size < (how.bytes_left or 2 * size)]
    able = [board for board in able if board[0].domain not in holdout] or able * (not already)
    count = min(len(already), MOST - len(already)) or min(max(FEWEST, round(SHARE * len(able))), MOST_AT_FIRST)
    turns, ranked = Counter[tuple[bool, str]](), list[tuple[bool, int, int, str]]()
    for device, how in sorted(able, key=lambda board: crc32(f"{seed} {board[0].name}".encode())):
        if device.name not in already:
            unlabelled = device.name not in taught and not how.counts.get("labelled")
            turns[unlabelled, device.domain] += 1
            ranked.append((unlabelled, turns[unlabelled, device.domain], len(ranked), device.name))
    return sorted(name for *_, name in sorted(ranked)[:count]) if len(already) < MOST else []
