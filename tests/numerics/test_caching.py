import pickle
import threading

import pytest

from probpde.numerics.caching import BoundedCache


def test_cache_computes_each_key_once():
    cache = BoundedCache(2)
    value = cache.get_or_compute("a", list)
    assert cache.get_or_compute("a", list) is value
    cache.clear()
    assert cache.get_or_compute("a", list) is not value


def test_cache_evicts_least_recently_used_key():
    cache = BoundedCache(2)
    for key in "abac":
        cache.get_or_compute(key, list)
    assert [key in cache for key in "abc"] == [True, False, True]


def test_cache_evicts_before_computing():
    cache = BoundedCache(1)
    cache.get_or_compute("a", list)
    assert cache.get_or_compute("b", lambda: len(cache)) == 0


def test_cache_stores_nothing_if_computation_raises():
    cache = BoundedCache(1)
    with pytest.raises(ZeroDivisionError):
        cache.get_or_compute("a", lambda: 1 / 0)
    assert "a" not in cache


def test_unpickled_cache_is_empty_and_has_same_capacity():
    cache = BoundedCache(2)
    cache.get_or_compute("unpicklable", threading.Lock)
    restored = pickle.loads(pickle.dumps(cache))
    assert len(restored) == 0
    for key in "abc":
        restored.get_or_compute(key, list)
    assert len(restored) == 2
