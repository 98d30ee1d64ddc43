"""Relevance models for click logs, and the search among them."""
