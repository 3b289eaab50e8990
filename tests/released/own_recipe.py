"""A user's subclass of a recipe. The release 0b6fb62 gave it no averaged weights."""

from reprotrain.recipes.nmt_brnn.trainer import Translator


class OwnTranslator(Translator):
    pass
