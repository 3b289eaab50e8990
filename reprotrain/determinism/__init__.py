"""What makes one computation repeat: keyed generators, pinned flags, editions and digests."""
