"""Reading scans in every format, and writing volumes on their grids."""
