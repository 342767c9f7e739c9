"""Fetching public weights and data."""
