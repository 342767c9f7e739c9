"""`Segmenter`, and one loader for each family of models."""
