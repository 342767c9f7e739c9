"""Finding a batch's cases and their labels."""
