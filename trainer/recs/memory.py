"""Refuse a fit that cannot fit in memory, before it starts and the system kills it.

Estimates are on the low side, so that nothing is refused which would have worked.
"""

from liftline import devices
from liftline.errors import UsageError

BASE_BYTES = 500_000_000  # the libraries, and the blocks that are being worked on
BYTES_PER_ID = 60  # the counts, orders and row pointers of each user and item


def require_memory(model: str, shape: tuple[int, int], model_bytes: float, advice: str) -> None:
    """Raise a `UsageError` unless this machine has the memory to train a model.

    Args:
        model: Its name.
        shape: The numbers of users and of items.
        model_bytes: What its factors take at the peak of a fit, with any arrays that it holds for each pair.
        advice: How else to need less, as words that begin a list of remedies.
    """
    needed, available = BASE_BYTES + BYTES_PER_ID * sum(shape) + model_bytes, devices.memory_bytes()
    if needed > available:
        raise UsageError(
            f"Training {model} on this log of {shape[0]:,} users and {shape[1]:,} items needs at least "
            f"{needed / 1e9:,.1f} GB of memory, and this machine has {available / 1e9:,.1f} GB. "
            f"{advice}, train on recent rows or a sample of the users, or use a larger machine."
        )
