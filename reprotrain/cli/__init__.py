"""This package is the command line. Hydra appears here and nowhere else."""
