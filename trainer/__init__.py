"""TensorFlow layers, losses, models and training. Nothing here imports Beam."""

from liftline import lazy

__getattr__, __all__ = lazy.exports(
    __name__,
    {
        "features": "ConcatFeatures EmbedTokens",
        "layers": "InverseLink LogitHeads TableDropout Towers",
        "losses": "TrueLogitLoss uplift_labels",
        "metrics": "LabelMean LabelVariance LossByArm MetricByArm TreatmentFraction UpliftMean",
    },
)
