"""The orders in which a grammar accepts an object's keys.

Enforcing the declared order would silently prevent a model from adding an optional key that it skipped.
Accepting every order without duplicates needs one state per subset of keys. Where that exceeds the budget,
only required keys are tracked, and optional keys may appear at any position.
"""

from collections.abc import Collection, Sequence
from enum import Enum
from math import prod

# Each chain of keys is ordered, and chains interleave freely. A key in no chain is not tracked.
KeyChains = tuple[tuple[str, ...], ...]


class KeyOrder(Enum):
    """Key-tracking strategies, from the most exact to the cheapest."""

    ANY = "every key once at most, in any order"
    REQUIRED_UNORDERED = "the required keys once, in any order, and the others without limit"
    REQUIRED_ORDERED = "the required keys once, as declared or sorted, and the others without limit"


def build_key_chains(keys: Sequence[str], required: Collection[str], order: KeyOrder) -> list[KeyChains]:
    """Return the alternative sets of chains that define the valid orders of `keys`.

    If `b` and `a` are required and `c` is not, `ANY` returns `[(("b",), ("a",), ("c",))]`. `REQUIRED_ORDERED`
    returns `[(("b", "a"),), (("a", "b"),)]`, because some templates sort a schema's keys.
    """
    tracked = [key for key in keys if key in required or order is KeyOrder.ANY]
    if order is KeyOrder.REQUIRED_ORDERED:
        return list(dict.fromkeys([(tuple(tracked),), (tuple(sorted(tracked)),)]))
    return [tuple((key,) for key in tracked)]


def count_transitions(keys: Sequence[str], required: Collection[str], order: KeyOrder) -> int:
    """Return the number of tracked-key transitions over all states for `keys` under `order`: 12 for three
    keys in any order.
    """
    total = 0
    for chains in build_key_chains(keys, required, order):
        states = prod(len(chain) + 1 for chain in chains)
        total += sum(states * len(chain) // (len(chain) + 1) for chain in chains)
    return total
