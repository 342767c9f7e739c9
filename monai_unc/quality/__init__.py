"""Judging a mask from plain data: its risk, a policy, regions and lesions."""
