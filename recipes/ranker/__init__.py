"""Neural re-ranking with KNRM."""

# It is recorded with each run, and rises whenever a result of this recipe changes.
ARITHMETIC = 4
