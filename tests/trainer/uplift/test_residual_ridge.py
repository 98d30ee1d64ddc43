import numpy as np

from liftline.trainer.uplift.residual_ridge import RIDGE_PENALTY, solve_ridge


def test_the_ridge_solver_agrees_with_the_closed_form():
    random, rows, tokens = np.random.default_rng(0), 2000, 30
    dense, codes = random.normal(size=(rows, 4)).astype(np.float32), random.integers(tokens, size=(rows, 1))
    design, weight = np.hstack([dense, np.eye(tokens)[codes[:, 0]]]), random.integers(3, size=rows)
    target = design @ random.normal(size=4 + tokens) + random.normal(size=rows)
    gram = design.T @ (weight[:, None] * design) + RIDGE_PENALTY * np.eye(4 + tokens)
    expected = np.linalg.solve(gram, design.T @ (weight * target))
    np.testing.assert_allclose(solve_ridge(dense, codes, tokens, target, weight), expected, atol=2e-3)
