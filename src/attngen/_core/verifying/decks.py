"""Random choices that leave no value out."""

import random
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, TypeVar

T = TypeVar("T")


class Decks:
    def __init__(self, shuffler: random.Random) -> None:
        self._shuffler = shuffler
        self._decks: dict[str, list[Any]] = defaultdict(list)

    def deal(self, deck: str, values: Sequence[T]) -> T:
        """Gives every one of `values` before it repeats any."""
        if not self._decks[deck]:
            self._decks[deck] = self._shuffler.sample(values, len(values))
        value: T = self._decks[deck].pop()
        return value
