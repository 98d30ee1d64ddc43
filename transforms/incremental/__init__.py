"""Pair showings with outcomes, and judge a model of them."""
