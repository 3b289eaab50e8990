"""This package reads and writes run folders. It imports torch only to handle tensors."""
