"""What is stored, as plain data: the JSON records, the recipe's settings, and the step that migrates older ones."""
