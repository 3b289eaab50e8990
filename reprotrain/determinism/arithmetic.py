"""The number of the library's arithmetic: how a program's steps are computed, to the last bit.

It rises by one whenever the same program would get another result, as after a corrected fault, a
new order or a kernel that rounds differently. A run records it, and nobody can choose it. Each
recipe has a number of its own, in its `__init__.py`, for its data and its model.

`tests/test_released.py` fails on a changed result until the number concerned is raised.
"""

ARITHMETIC = 7
