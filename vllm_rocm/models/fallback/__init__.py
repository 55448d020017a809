"""Models that have no family here, run through transformers' own code."""
