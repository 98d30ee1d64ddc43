"""Uplift modelling and debiased recommendation on Apache Beam and TensorFlow."""
