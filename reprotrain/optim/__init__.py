"""Optimizers, schedules, clipping and the loss scale turn a gradient into new weights."""
