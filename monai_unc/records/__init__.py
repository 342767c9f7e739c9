"""The plain data that the layers share and store, and the names of the files that hold it."""
