"""What people make of a run: decisions, corrections, the audit, the page, the exports and the release."""
