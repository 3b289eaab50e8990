"""A module for each command that reads or proves a run."""
