"""The command line. Hydra appears here and nowhere else."""
