"""The models that `--model` can name. Each is given by its path, so that listing them loads no TensorFlow."""

UPLIFT = {
    "auto": "liftline.trainer.default:Default",
    "plain": "liftline.trainer.plain:Plain",
}
RECS = {
    "exposure-mf": "liftline.trainer.recs.exposure_mf:ExposureMF",
    "rel-mf": "liftline.trainer.recs.rel_mf:RelMF",
    "rel-mf-log": "liftline.trainer.recs.rel_mf_log:RelMFLog",
    "wmf": "liftline.trainer.recs.wmf:WMF",
    "expomf": "liftline.trainer.recs.expomf:ExpoMF",
    "popularity": "liftline.trainer.recs.popularity:Popularity",
}
