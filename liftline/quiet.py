"""Keep TensorFlow's and Beam's logs off the screen, unless something crashes."""

import contextlib
import io
import logging
import os
import sys
import tempfile
import warnings
from collections.abc import Iterator
from typing import TextIO

from liftline.errors import Failure, no_room

STDERR = 2


@contextlib.contextmanager
def quiet_libraries() -> Iterator[TextIO]:
    """Yield a stream that still reaches the user. Native code writes straight to the descriptor, before
    any log level applies, so that is what gets redirected."""
    sys.stderr.flush()
    on_descriptor, disabled = _is_descriptor(sys.stderr), logging.root.manager.disable
    with (
        open(os.dup(STDERR), "w", encoding=sys.stderr.encoding, errors="replace") as screen,
        tempfile.TemporaryFile("w+", errors="replace") as log,
        warnings.catch_warnings(action="ignore"),
    ):
        os.dup2(log.fileno(), STDERR)
        logging.disable(logging.WARNING)
        try:
            yield screen if on_descriptor else sys.stderr
        except Exception as error:
            if not (isinstance(error, Failure) or no_room(error)):
                log.seek(0)
                screen.write(log.read())
            raise
        finally:
            with contextlib.suppress(OSError):  # the log may be on a full disk
                sys.stderr.flush()
            os.dup2(screen.fileno(), STDERR)
            logging.disable(disabled)


def _is_descriptor(stream: TextIO) -> bool:
    try:
        return stream.fileno() == STDERR
    except io.UnsupportedOperation:  # a notebook's stream
        return False
