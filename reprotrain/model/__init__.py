"""These modules read and set the user's `nn.Module`: its tensors, masks, modes and compilation."""
