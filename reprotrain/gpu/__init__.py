"""A GPU is quick only while the host seldom waits for it."""
