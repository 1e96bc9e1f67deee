"""Token-budget batches for sequences of varying length, on any number of hosts."""
