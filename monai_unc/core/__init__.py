"""One scan in, one result out."""
