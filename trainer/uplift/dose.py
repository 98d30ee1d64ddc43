"""What `--dose` adds to a model: arms that are amounts share one response curve.

Each tried dose stays an arm, with a score of its own. The amounts enter as priors, so that a small arm borrows from its
neighbours, while a large one overrules them and may take any shape:

    the average effects      are smoothed along the dose when the model is calibrated (`smooth_effects`)
    the sparse regression    has terms that grow with the dose up to some amount (`dose_scopes`)
    the ridge regression     lets the features change the curve's size, and then its shape (`dose_components`)

`doses` always has the amount of every arm, with the control's first.
"""

from collections.abc import Sequence

import numpy as np
from scipy.special import softmax

MAX_PLATEAUS = 6  # the doses at which a term of the sparse regression may stop growing
MAX_ARMS_APART = 10
COMPONENTS = 3

HALF_EFFECT_DOSES = (1e-9, 0.1, 0.3, 1.0, 1e3)  # of the Emax curves, over the largest dose: from a step to a line
# A departure from those curves is a Gaussian process, with a share of its variance that is each arm's own.
LENGTH_SCALE = 0.35
OWN_SHARES = (0.01, 0.3)
DEPARTURE_VARIANCES = np.geomspace(0.01, 1e8, 41)  # over an arm's sampling variance


def dose_scopes(doses: Sequence[float]) -> np.ndarray:
    """Return the factors by which a term may apply to the arms, by [scope, arm]. The first is 1 for all.

    The others are the same for all treated arms, proportional to the dose, or proportional up to a plateau. Unless
    the arms are many, each also has a scope of its own, so that a dose which is unlike its neighbours can show it.
    """
    position = _positions(doses)
    inner = np.sort(position[(position != 0) & (np.abs(position) < 1)])
    plateaus = inner[np.linspace(0, len(inner) - 1, min(len(inner), MAX_PLATEAUS)).round().astype(int)]
    ramps = [(position / plateau).clip(0, 1) for plateau in plateaus]
    own = np.eye(len(position))[1:] if len(position) <= MAX_ARMS_APART else ()
    scopes = np.array([np.ones(len(position)), position != 0, position, *ramps, *own], np.float32)
    return scopes[np.sort(np.unique(scopes, axis=0, return_index=True)[1])]


def dose_components(doses: Sequence[float], arm_shares: np.ndarray) -> np.ndarray:
    """Return the principal components of a random response curve, by [component, arm].

    The curve is a step, plus a line, plus a random walk along the dose. The components are 0 in the control, and
    uncorrelated under the arms' shares, so each can have a regression of its own.
    """
    position = _positions(doses)
    distance, sign = np.abs(position), np.sign(position)
    walk = np.minimum.outer(distance, distance) * (np.outer(sign, sign) > 0)
    covariance = 0.25 * np.outer(sign != 0, sign != 0) + np.outer(position, position) + walk
    root = np.sqrt(arm_shares)
    centring = root[:, np.newaxis] * (np.eye(len(position)) - arm_shares)
    _, vectors = np.linalg.eigh(centring @ covariance @ centring.T)
    components = vectors.T[::-1][: min(COMPONENTS, len(position) - 1)] / root
    return np.asarray(components - components[:, :1])


def smooth_effects(doses: Sequence[float], effects: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return the posterior mean of each treated arm's average effect.

    The effect at the dose d is `b * shape(d) + departure(d)`. The shape is one of a few Emax curves, d / (d + ED50), or
    a parabola, and b has a flat prior, so the size of the whole curve is not shrunk. The shapes, and the size of the
    departure, are averaged over by their marginal likelihood. That is model averaging as in MCP-Mod (Bretz, Pinheiro
    and Branson 2005, "Combining multiple comparisons and modeling techniques in dose-response studies"), but the
    departure lets precise effects stay as they are.

    Args:
        doses: The arms' amounts.
        effects: The measured effect of each treated arm.
        variances: The sampling variance of each arm's mean, with the control's first.
    """
    if len(effects) < 2 or not variances.all():
        return effects
    position, unit = _positions(doses), np.sqrt(np.median(variances))
    measured, noise = effects / unit, (np.diag(variances[1:]) + variances[0]) / unit**2
    distance, contrasts = np.abs(position[1:]), np.eye(len(position))[1:] - np.eye(len(position))[0]
    shapes = [*(np.sign(position[1:]) * distance / (distance + half) for half in HALF_EFFECT_DOSES), distance**2]
    smooth = np.exp(-((np.subtract.outer(position, position) / LENGTH_SCALE) ** 2) / 2)

    log_likelihoods, means = [], []
    for own_share in OWN_SHARES:
        departure = contrasts @ ((1 - own_share) * smooth + own_share * np.eye(len(position))) @ contrasts.T
        for variance in DEPARTURE_VARIANCES:
            precision = np.linalg.inv(variance * departure + noise)
            for shape in (shape / np.linalg.norm(shape) for shape in shapes):
                information = shape @ precision @ shape
                residuals = measured - shape * (shape @ precision @ measured) / information
                fit = np.linalg.slogdet(precision)[1] - np.log(information) - residuals @ precision @ residuals
                log_likelihoods.append(fit / 2)
                means.append(measured - noise @ precision @ residuals)
    return np.asarray(unit * softmax(log_likelihoods) @ means)


def _positions(doses: Sequence[float]) -> np.ndarray:
    """Return each arm's dose less the control's, scaled so that the furthest is 1 or -1."""
    distance = np.subtract(doses, doses[0], dtype=float)
    return np.asarray(distance / np.abs(distance).max())
