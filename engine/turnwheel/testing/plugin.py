"""Turnwheel's pytest plugin."""
