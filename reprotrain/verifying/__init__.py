"""`verify`: proving a run or a setup, and naming the culprit when that fails."""
