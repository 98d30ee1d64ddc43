"""Reusable PTransforms over Arrow record batches.

This package holds only Beam code. `io`, `parallel`, `combiners` and `spill` serve all products, and the other modules
one each. The public transforms load when they are first named, since some of them need TensorFlow.
"""

from typing import TYPE_CHECKING

from liftline import lazy

if TYPE_CHECKING:  # for editors
    from liftline.transforms.io import ReadTable as ReadTable
    from liftline.transforms.io import WriteParquet as WriteParquet
    from liftline.transforms.recs import CountClicks as CountClicks
    from liftline.transforms.serving import Recommend as Recommend
    from liftline.transforms.uplift.prepare import PrepareTrial as PrepareTrial
    from liftline.transforms.uplift.scoring import ScoreUplift as ScoreUplift
    from liftline.transforms.uplift.trial import CheckTrial as CheckTrial
    from liftline.transforms.uplift.trial import EvaluateUplift as EvaluateUplift

__getattr__, __all__ = lazy.exports(
    __name__,
    {
        "io": "ReadTable WriteParquet",
        "recs": "CountClicks",
        "serving": "Recommend",
        "uplift.prepare": "PrepareTrial",
        "uplift.scoring": "ScoreUplift",
        "uplift.trial": "CheckTrial EvaluateUplift",
    },
)
