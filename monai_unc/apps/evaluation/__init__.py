"""Metrics against labels and unfamiliar scans, and tuning a recipe by them."""
