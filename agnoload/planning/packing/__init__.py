"""From a histogram of lengths to the patterns that packed rows follow."""

from agnoload.planning.packing.patterns import Patterns, find_patterns

__all__ = ["Patterns", "find_patterns"]
