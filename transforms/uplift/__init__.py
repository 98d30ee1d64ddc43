"""Check, prepare, score and evaluate a trial."""
