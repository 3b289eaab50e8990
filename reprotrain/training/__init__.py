"""Training: the step, the loop over epochs, and the session that ties them to a folder."""
