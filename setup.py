"""Beam's `--setup_file` needs this file; the metadata is in pyproject.toml."""

from setuptools import setup

setup()
