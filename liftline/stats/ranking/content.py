"""Content-based estimates: what the attributes of items or users say about those that have no clicks.

`ContentFeatures` holds the attributes as sparse vectors. `impute_rows` regresses any factors on them.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Self

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csr_array

from liftline.stats.ranking import csr

KNOTS = 16  # of a number's spline
MAX_COMPONENTS = 32  # of a vector
MAX_RIDGE_FEATURES, MAX_RIDGE_ROWS = 3000, 200_000
MAX_KERNEL_ROWS, KERNEL_RIDGE = 4000, 0.5
DEFAULT_RIDGE = 1.0  # Rows have the norm 1, so this is as much as one more row with the mean's target.


def unit_rows(matrix: csr_array) -> csr_array:
    """Return the matrix in float32, with every row that is not zero scaled to the norm 1."""
    norms = np.sqrt(matrix.power(2).sum(axis=1))
    return csr.with_values(matrix, matrix.data / np.maximum(norms, 1e-12)[csr.row_indices(matrix)])


def encode_number(values: np.ndarray, is_missing: np.ndarray) -> csr_array:
    """Return a linear spline basis of the values' ranks, so that near values overlap. Missing is a level of its own."""
    present = np.flatnonzero(~is_missing)
    _, level, counts = np.unique(values[present], return_inverse=True, return_counts=True)
    position = (KNOTS - 1) * (counts.cumsum() - counts / 2)[level] / max(len(present), 1)  # ties share their mid-rank
    basis = np.zeros((len(values), KNOTS + 1), np.float32)
    basis[present, :KNOTS] = np.maximum(1 - np.abs(position[:, None] - np.arange(KNOTS)) / 1.5, 0)
    basis[is_missing, KNOTS] = 1
    return csr_array(basis)


def encode_vector(z_scores: np.ndarray) -> csr_array:
    """Return the leading principal components of centred vectors, such as embeddings."""
    _, axes = np.linalg.eigh(z_scores.T @ z_scores)
    return csr_array(z_scores @ axes[:, -MAX_COMPONENTS:])


def encode_tokens(rows: np.ndarray, tokens: np.ndarray, weights: np.ndarray | None, n_rows: int) -> csr_array:
    """Return a column for each token that two rows or more have, holding 1 or else the sum of its `weights`."""
    distinct, columns = np.unique(tokens, return_inverse=True)
    matrix = csr_array((np.ones(len(rows)) if weights is None else weights, (rows, columns)), (n_rows, len(distinct)))
    matrix.eliminate_zeros()
    matrix = matrix if weights is not None else matrix.sign()
    return matrix[:, np.flatnonzero(csr.column_counts(matrix) > 1)]


@dataclasses.dataclass(frozen=True, eq=False)
class ContentFeatures:
    """The attributes of some items or users, as a sparse vector for each.

    Attributes:
        matrix: By [row, feature]. Within each attribute a row has the norm 1 or 0.
        attribute: The number of the attribute that each feature stands for.
        described: A mask of the rows that the user's table has.
    """

    matrix: csr_array
    attribute: np.ndarray
    described: np.ndarray

    @classmethod
    def from_attributes(cls, encoded: Sequence[csr_array]) -> Self:
        """Set the attributes' encodings side by side."""
        matrix = sparse.hstack([unit_rows(part) for part in encoded], "csr")
        attribute = np.arange(len(encoded)).repeat([part.shape[1] for part in encoded])
        return cls(matrix, attribute, np.ones(matrix.shape[0], bool))

    @property
    def n_attributes(self) -> int:
        """The number of attributes, up to the last that has a feature."""
        return int(self.attribute.max(initial=0)) + 1

    def take(self, rows: np.ndarray) -> "ContentFeatures":
        """Return some rows. Row -1 is one that is not described."""
        return ContentFeatures(csr.take_rows(self.matrix, rows), self.attribute, (rows >= 0) & self.described[rows])

    def similarities(self, rows: np.ndarray, others: np.ndarray) -> np.ndarray:
        """Return the cosine of `rows[r]` and `others[r, n]` in each attribute, by [r, n, attribute]."""
        products = self.matrix[rows.repeat(others.shape[1])].multiply(self.matrix[others.ravel()])
        return np.asarray((products @ self._membership).toarray().reshape(*others.shape, -1))

    @functools.cached_property
    def _membership(self) -> csr_array:
        n_features = len(self.attribute)
        return csr.from_pairs(np.arange(n_features), self.attribute, (n_features, self.n_attributes)).astype(np.float32)


def regress(
    features: ContentFeatures, fitted: np.ndarray, targets: np.ndarray, rows: np.ndarray, ridge: float = DEFAULT_RIDGE
) -> np.ndarray:
    """Return by how much the targets of `rows` are predicted to differ from the mean of the fitted ones.

    It is a ridge regression with a free intercept, on the commonest features, with each row scaled to the norm 1.

    Args:
        features: Of all rows.
        fitted: The rows to learn from.
        targets: Theirs, by [row, target].
        rows: The rows to predict.
        ridge: The penalty on the squared coefficients.

    References:
        Gantner, Drumond, Freudenthaler, Rendle and Schmidt-Thieme (2010), "Learning attribute-to-feature mappings for
        cold-start recommendations", ICDM.
    """
    design = unit_rows(features.matrix[fitted])
    kept = np.sort(np.argsort(-csr.column_counts(design), stable=True)[:MAX_RIDGE_FEATURES])
    design = design[:, kept].astype(float)
    means = design.mean(axis=0)
    gram = (design.T @ design).toarray() - np.outer(len(fitted) * means, means)
    gram[np.diag_indices_from(gram)] += ridge
    coefficients = linalg.solve(gram, design.T @ (targets - targets.mean(axis=0)), overwrite_a=True, assume_a="pos")
    coefficients = coefficients.astype(np.float32)
    return np.asarray(unit_rows(features.matrix[rows])[:, kept] @ coefficients - np.float32(means @ coefficients))


def regress_with_interactions(
    features: ContentFeatures, fitted: np.ndarray, targets: np.ndarray, rows: np.ndarray
) -> np.ndarray:
    """Do as `regress` does, with the products of all pairs of features too, such as a genre in a decade.

    It is a kernel ridge regression, whose kernel is the mean of the rows' cosine and of its square. That solves a
    system with a row for each fitted one, so with more than `MAX_KERNEL_ROWS` of them the products are left out.
    """
    if len(fitted) > MAX_KERNEL_ROWS:
        return regress(features, fitted, targets, rows)
    basis = unit_rows(features.matrix[fitted]).T.tocsr()

    def kernel(some: np.ndarray) -> np.ndarray:
        cosines = (unit_rows(features.matrix[some]) @ basis).toarray()
        return np.asarray(cosines * (1 + cosines) / 2)

    gram = kernel(fitted) + KERNEL_RIDGE * np.eye(len(fitted))
    duals = linalg.solve(gram, targets - targets.mean(axis=0), overwrite_a=True, assume_a="pos").astype(np.float32)
    return np.vstack([kernel(block) @ duals for block in np.array_split(rows, len(rows) // MAX_KERNEL_ROWS + 1)])


def regression_rows(features: ContentFeatures, learned: np.ndarray) -> np.ndarray:
    """Return the described rows among those of the mask `learned`, or an even sample of them if they are very many."""
    rows = np.flatnonzero(learned & features.described)
    return rows[:: len(rows) // MAX_RIDGE_ROWS + 1]


def impute_rows(features: ContentFeatures, factors: np.ndarray, learned: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Predict the factors of the described rows outside the mask `learned`, from those inside it.

    Returns:
        All the factors, and a mask of the rows that were predicted.
    """
    fitted = regression_rows(features, learned)
    placed = features.described & ~learned & bool(len(fitted))
    factors = np.array(factors)
    if placed.any():
        targets = factors[fitted]
        factors[placed] = targets.mean(axis=0) + regress(features, fitted, targets, np.flatnonzero(placed))
    return factors, placed
