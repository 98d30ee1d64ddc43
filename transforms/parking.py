"""Pass a large element from one stage of a job to the next as a file.

Whatever waits for a side input, or is one, is encoded by the runner, and no runner takes an element of 2 GiB. All ids
of a large log are more than that.
"""

import uuid
from typing import Any

from liftline import storage
from liftline.artifacts import codec


def park(value: Any, folder: str) -> str:
    """Write a value to a new file in `folder`, and return its path. A retry writes another."""
    path = storage.join(folder, f"parked-{uuid.uuid4().hex}")
    storage.write(path, codec.encode(value))
    return path


def fetch(path: str) -> Any:
    """Return the value that was parked at `path`."""
    return codec.decode(storage.read(path))
