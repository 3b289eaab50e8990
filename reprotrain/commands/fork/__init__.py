"""`fork`: a new run that goes on from a step of another.

`point.py` takes the state from the parent, with the parent's program. `graft.py` writes a run
folder around it, with the new one. From there on a fork is a run like any other.
"""
