"""Reading, writing and merging declared state, whatever object holds it."""
