"""`fork` starts a new run from a step of another.

`parent_state.py` takes a checkpoint from the parent, with the parent's program. `write_fork.py`
writes a run folder around it, with the new program. From there on a fork is a run like any other.
"""
