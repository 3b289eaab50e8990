"""Makes `reprotrain.universal` importable in a checkout, where it lies beside this package.

A module with a `__path__` is a package. Once installed, the real folder is here, and comes first.
"""

from .installation import UNIVERSAL

__path__ = [str(UNIVERSAL)]
