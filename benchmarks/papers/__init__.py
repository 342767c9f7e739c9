"""The experiments of the two papers. ``docs/results.md`` has their commands and results."""
