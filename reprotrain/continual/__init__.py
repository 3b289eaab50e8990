"""The Fisher information and the EWC penalty let a model learn tasks in turn."""
