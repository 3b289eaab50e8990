"""These modules find a run's folder, open it, train it, and replay its past."""
