"""From a gradient to new weights: optimizers, schedules, clipping and the loss scale."""
