"""The mathematics of learning tasks in turn: the Fisher information and the EWC penalty."""
