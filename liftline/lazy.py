"""Exports that are imported on first use, since Beam and TensorFlow take seconds to load."""

import contextlib
import gc
import importlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

SELDOM = 100_000  # allocations between collections


@contextlib.contextmanager
def seldom_collected() -> Iterator[None]:
    """Importing Beam and TensorFlow makes a million lasting objects, which the collector would go over many times."""
    usual = gc.get_threshold()
    raises = 0 < usual[0] < SELDOM  # not if another thread has, which will also set it back
    if raises:
        gc.set_threshold(SELDOM)
    try:
        yield
    finally:
        if raises:
            gc.set_threshold(*usual)


def exports(package: str, modules: Mapping[str, str]) -> tuple[Callable[[str], Any], list[str]]:
    """A package's `__getattr__` and `__all__`. `modules` maps each submodule to its exports, spaces between."""
    homes = {name: module for module, names in modules.items() for name in names.split()}

    @seldom_collected()
    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module = importlib.import_module(f"{package}.{homes[name]}")
        return module if name == homes[name] else getattr(module, name)

    return load, sorted(homes)
