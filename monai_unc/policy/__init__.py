"""Judging a mask: its risk, its flag and where to look. `judge.judge` is the way in."""
