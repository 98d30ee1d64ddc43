"""Reusable PTransforms over Arrow record batches."""
