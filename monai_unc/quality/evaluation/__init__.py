"""Measuring masks and maps against reference labels."""
