"""The maths, in NumPy only: sums that merge with `+`, and the figures that are functions of them."""
