"""Counters of observed turns, stored next to the captures, which contain only the faulty turns."""

from msgspec import Struct

COUNTER_FILE_PATTERN = ".turnwright-tally-*"


class TurnCounter(Struct):
    turns: int = 0
    faulty: int = 0


TurnCounters = dict[str, TurnCounter]  # by model; each process writes its own file
