"""Count and pack clicks, make lists, and judge them."""
