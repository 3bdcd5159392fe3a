"""Limits on the compilation cost of one grammar. Keywords that exceed a limit are relaxed.

There are three limits:
- Size, counted in rule alternatives. xgrammar's compile time is quadratic in the number of rules.
- Transitions between the states that track which keys an object has.
- String positions that accept most tokens, since an engine may scan its vocabulary for each one.
  They come from length bounds, patterns, and keys that must differ from the declared ones.
"""

from collections.abc import Collection, Hashable, Sequence

from turnwright.grammar.key_order import KeyOrder, count_transitions

# xgrammar compiles this `maxLength` in a few seconds. Engines that count at run time support more.
DEFAULT_LONGEST_STRING = 128
_MAX_SIZE = 6000  # over 100 tools of six keys each
_MIN_SIZE_SHARE = 100  # enough for a tool with a dozen unconstrained keys
_MAX_TRANSITIONS = 1000
_MAX_TRANSITIONS_PER_OBJECT = 448  # seven keys in any order
_FREE_TRANSITIONS = 12  # three keys in any order


class GrammarBudget:
    """The remaining size, transition and position limits of one grammar."""

    def __init__(self, longest_string: int = DEFAULT_LONGEST_STRING) -> None:
        self.longest_string = longest_string
        self.remaining_size = _MAX_SIZE
        self.relaxed_key_count = 0  # objects whose undeclared keys may collide with declared keys
        self._remaining_transitions = _MAX_TRANSITIONS
        self._remaining_positions = 2.0 * longest_string
        self._charged_purposes: set[Hashable] = set()

    def get_size_share(self, schema_count: int) -> int:
        """Return an equal share of the remaining size for one of `schema_count` schemas. Unused size goes to
        later schemas.
        """
        return max(self.remaining_size // schema_count, _MIN_SIZE_SHARE)

    def reserve_positions(self, purpose: Hashable, position_count: float) -> bool:
        """Reserve string positions for `purpose`, and return whether enough remain.

        Each `purpose` is charged once, because its rule is shared.
        """
        if purpose not in self._charged_purposes:
            if position_count > self._remaining_positions:
                return False
            self._remaining_positions -= position_count
            self._charged_purposes.add(purpose)
        return True

    def reserve_key_order(self, keys: Sequence[str], required: Collection[str]) -> KeyOrder:
        """Return the most exact `KeyOrder` for `keys` that fits the budget, and reserve its transitions."""
        for order in (KeyOrder.ANY, KeyOrder.REQUIRED_UNORDERED):
            cost = count_transitions(keys, required, order)
            if cost <= _FREE_TRANSITIONS:
                return order
            if cost <= min(self._remaining_transitions, _MAX_TRANSITIONS_PER_OBJECT):
                self._remaining_transitions -= cost
                return order
        return KeyOrder.REQUIRED_ORDERED
