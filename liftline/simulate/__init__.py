"""Simulated logs whose truth is known."""

from liftline.simulate.trials import SimulatedTrial, criteo_like, trial

__all__ = ["SimulatedTrial", "criteo_like", "trial"]
