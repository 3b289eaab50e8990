"""Several processes that compute what one would: how they start, talk, add and stop."""
