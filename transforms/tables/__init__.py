"""Users' files as record batches, and record batches as files."""
