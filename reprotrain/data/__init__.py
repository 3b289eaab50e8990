"""Data sets and streams become batches here, in an order that the seed and the step decide."""
