"""Causal and bidirectional transformer language models."""
