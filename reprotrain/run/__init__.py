"""A run in its folder: which run it is, opening it, training it, and reading its past."""
