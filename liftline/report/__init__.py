"""The verdict in words, and the one-page report."""
