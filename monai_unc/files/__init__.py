"""Reading and writing plain files safely."""
