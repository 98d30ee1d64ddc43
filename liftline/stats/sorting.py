"""Sort keys, and find the runs of equal ones."""

import numpy as np


def key_order(keys: np.ndarray) -> np.ndarray:
    """A stable `argsort` of uint64 hashes. Sorting values is far quicker, so each key's last bits carry its place."""
    places = np.uint64((1 << len(keys).bit_length()) - 1)
    packed = keys - keys.min(initial=2**64 - 1)
    packed <<= np.uint64(64 - max(int(packed.max(initial=0)).bit_length(), 1))  # a range of keys shares its first bits
    packed &= ~places
    packed |= np.arange(len(keys), dtype=np.uint64)
    packed.sort()
    order = np.bitwise_and(packed, places, out=packed).view(np.int64)
    nearly = keys.take(order)
    return order.take(np.argsort(nearly, stable=True)) if (nearly[1:] < nearly[:-1]).any() else order


def run_starts(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys begins."""
    return np.flatnonzero(np.concatenate([np.ones(min(len(keys), 1), bool), keys[1:] != keys[:-1]]))
