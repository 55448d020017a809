"""`doctor` and `report`: what this machine runs, whether it is right, and how fast."""
