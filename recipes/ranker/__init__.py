"""Neural re-ranking with KNRM."""
