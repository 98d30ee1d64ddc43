"""The Beam jobs of each product. `pipeline` makes one of your own, on the `direct` runner by default."""

from typing import TYPE_CHECKING

from liftline import lazy

if TYPE_CHECKING:
    from liftline.runtime.runners import pipeline as pipeline

__getattr__, __all__ = lazy.exports("liftline", {"runtime.runners": "pipeline"})
