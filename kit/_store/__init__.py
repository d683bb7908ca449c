"""Storage. The rules of a run's life are written once, against the narrow seam in `seam.py`."""
