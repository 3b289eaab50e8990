"""What makes one computation repeat: keyed generators, pinned flags and digests."""
