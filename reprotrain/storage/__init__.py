"""The format of a run folder. Its readers import no torch until tensors are asked for."""
