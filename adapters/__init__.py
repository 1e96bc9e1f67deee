"""One framework a file. Adapters translate batches and decide nothing."""
