"""A run records how its trainer came to be, so that another process can create it again."""
