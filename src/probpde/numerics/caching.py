"""A bounded cache for values that can be recomputed."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any


class BoundedCache[Key: Hashable, Value]:
    """A least-recently-used cache that is empty after pickling.

    Cached values such as factorisations are large, and some cannot be pickled, so workers recompute them.
    """

    def __init__(self, max_size: int) -> None:
        self._max_size = max_size
        self._entries: OrderedDict[Key, Value] = OrderedDict()

    def get_or_compute(self, key: Key, compute: Callable[[], Value]) -> Value:
        """Return the value stored for `key`, or store and return `compute()`."""
        if key in self._entries:
            self._entries.move_to_end(key)
            return self._entries[key]
        # Evicting first keeps the peak memory at `max_size` values.
        self._evict_entries(self._max_size - 1)
        value = compute()
        self._entries[key] = value
        return value

    def get(self, key: Key) -> Value | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: Key, value: Value) -> None:
        self._entries[key] = value
        self._entries.move_to_end(key)
        self._evict_entries(self._max_size)

    def clear(self) -> None:
        self._entries.clear()

    def _evict_entries(self, retained_count: int) -> None:
        while len(self._entries) > retained_count:
            self._entries.popitem(last=False)

    def __contains__(self, key: Key) -> bool:
        return key in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._max_size,)


@dataclass(frozen=True, eq=False)
class IdentityKey:
    """The key of an object that cannot be hashed by value. It keeps the object alive, so its id is not reused."""

    target: object

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, IdentityKey) and other.target is self.target
