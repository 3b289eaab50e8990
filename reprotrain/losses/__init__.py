"""A loss may have named terms, or span the whole batch, and still be computed shard by shard."""
