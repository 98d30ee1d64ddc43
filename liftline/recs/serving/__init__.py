"""Serving a stored recommender, in batch and in process."""
