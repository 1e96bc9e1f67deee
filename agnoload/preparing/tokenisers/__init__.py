"""Hugging Face tokenisers, SentencePiece models and plain bytes, behind one interface."""
