"""Text to tokens: what `agnoload prepare` does, as functions."""

from agnoload.preparing.beam.launch import prepare_on_beam
from agnoload.preparing.corpus import Corpus
from agnoload.preparing.local import prepare

__all__ = ["Corpus", "prepare", "prepare_on_beam"]
