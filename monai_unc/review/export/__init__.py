"""A finished case as objects for a PACS or a viewer, made from its saved files."""
