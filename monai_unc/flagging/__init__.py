"""Putting a policy's verdict into records and run folders, and into words."""
