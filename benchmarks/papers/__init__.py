"""The experiments of the two papers. ``docs/papers.md`` has their commands and results."""
