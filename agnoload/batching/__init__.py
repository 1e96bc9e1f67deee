"""Fills the steps of a plan with the data of a source.

`batches` is the public class. Once for a run, `inputs` makes one source of what it was given, and
`schema` settles what the batches hold. Then `building` reads a few steps at a time, `layout` puts
their tokens into rows, `masks` makes the loss mask, and `counting` adds the global counts.
"""
