"""Text to tokens: what `agnoload prepare` does, as functions."""

from agnoload.preparing.corpus import Corpus
from agnoload.preparing.local import prepare
from agnoload.preparing.on_beam import prepare_on_beam

__all__ = ["Corpus", "prepare", "prepare_on_beam"]
