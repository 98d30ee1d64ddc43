"""A training task's files, on any file system that TensorFlow has, and its command line."""

import argparse
import os
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from liftline import options


def read(*parts: str) -> bytes:
    with tf.io.gfile.GFile(os.path.join(*parts), "rb") as file:
        return file.read()


def write(content: str | bytes, *parts: str) -> None:
    tf.io.gfile.makedirs(os.path.join(*parts[:-1]))
    with tf.io.gfile.GFile(os.path.join(*parts), "wb") as file:
        file.write(content)


def main(train: Callable[[str, str, Any], object], settings: type) -> None:
    parser = argparse.ArgumentParser(description=train.__doc__)
    parser.add_argument("prepared")
    parser.add_argument("out")
    for field in options.fields(settings):
        parser.add_argument(options.spelled(field), help=field.metadata["help"])
    given = vars(parser.parse_args())
    train(given.pop("prepared"), given.pop("out"), options.build(settings, given))
