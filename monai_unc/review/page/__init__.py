"""The review report: pictures of each case, charts of the cohort, and the page that holds them."""
