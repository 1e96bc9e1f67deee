"""Sources that pyarrow reads: Arrow, Parquet and Hugging Face data sets."""
