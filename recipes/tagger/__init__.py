"""Sequence tagging with a BiLSTM-CRF and pooled contextual embeddings."""
