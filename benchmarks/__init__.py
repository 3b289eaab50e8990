"""`make bench`: reprotrain beside its peers, on the same work."""
