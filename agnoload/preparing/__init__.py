"""Text to tokens: what `agnoload prepare` does, as functions."""

from agnoload.preparing.corpus import Corpus
from agnoload.preparing.running import prepare, prepare_on_beam

__all__ = ["Corpus", "prepare", "prepare_on_beam"]
