"""Which parameters travel together, and which rank keeps each.

A parameter is never cut. So an optimizer does to it exactly what it does without shards, whatever
that is.
"""

import itertools
import re

SMALLEST_BLOCK = 1 / 64  # Of the model.


def blocks_of(names: list[str], sizes: list[int]) -> list[list[int]]:
    """Such as a transformer's layers. Small ones are joined."""

    def block(at: int) -> str:
        numbered = re.match(r"(.*?\.)?\d+\.", names[at])
        return numbered[0] if numbered else names[at].rpartition(".")[0]

    blocks: list[list[int]] = []
    enough = SMALLEST_BLOCK * sum(sizes)
    for _, places in itertools.groupby(range(len(names)), block):
        if not blocks or sum(sizes[at] for at in blocks[-1]) >= enough:
            blocks.append([])
        blocks[-1] += places
    return blocks


def assign_owners(costs: list[int], ranks: list[int]) -> list[int]:
    """The costliest first, each to the rank that has least. Like layers go round the ranks."""
    loads, owners = dict.fromkeys(ranks, 0), [0] * len(costs)
    for at in sorted(range(len(costs)), key=lambda at: -costs[at]):
        owners[at] = min(loads, key=loads.__getitem__)
        loads[owners[at]] += costs[at]
    return owners
