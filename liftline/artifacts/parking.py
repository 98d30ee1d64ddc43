"""Pass a large element from one stage of a job to the next as a file.

Whatever waits for a side input, or is one, is encoded by the runner, and no runner takes an element of 2 GiB. All ids
of a large log are more than that.
"""

import uuid
from typing import Any

import pyarrow as pa

from liftline import storage
from liftline.artifacts import codec

COMPRESSION = "zstd"


def park(value: Any, folder: str) -> str:
    """Write a value to a new file in `folder`, and return its path. A retry writes another."""
    return park_encoded(codec.encode(value), folder)


def park_encoded(content: bytes, folder: str) -> str:
    """Do as `park` does, with a value that `codec` has encoded. The path ends in its size before compression."""
    path = storage.join(folder, f"parked-{uuid.uuid4().hex}-{len(content)}")
    storage.write(path, pa.compress(content, COMPRESSION, asbytes=True))
    return path


def fetch(path: str) -> Any:
    """Return the value that was parked at `path`."""
    return codec.decode(pa.decompress(storage.read(path), int(path.rpartition("-")[2]), COMPRESSION, asbytes=True))
