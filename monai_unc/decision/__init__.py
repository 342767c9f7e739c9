"""Calibrating a policy on ordinary scans, and applying it to new ones."""
