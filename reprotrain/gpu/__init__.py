"""A GPU needs few waits for the host, and a fixed workspace, to be quick and to repeat."""
