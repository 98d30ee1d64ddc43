"""The names of the gates, as `--accept` takes them and night.json stores them."""

GATES = ("schema", "rows", "blank", "constant", "drift", "stale", "clicks")  # those that a user may overrule
