"""Computing a run. Nothing here writes a file, so a replay runs the very same code."""
