"""MedSAM and SAM with box prompts, through ``transformers``."""
