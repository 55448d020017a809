"""What only the offline API, `llm.py`, needs."""
