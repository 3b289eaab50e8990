"""Makes `reprotrain.recipes` importable in a checkout, where the recipes lie beside this package.

A module with a `__path__` is a package. Once installed, the real folder is here, and comes first.
"""

from .installation import RECIPES

__path__ = [str(RECIPES)]
