"""Sources that pyarrow reads: Arrow, Parquet and Hugging Face data sets."""

from agnoload.core.extras import needs_extra
from agnoload.formats.format import Files, Opened, Options


def open_parquet(files: Files, options: Options) -> Opened:
    return _open(files, options, is_parquet=True)


def open_arrow(files: Files, options: Options) -> Opened:
    return _open(files, options, is_parquet=False)


def _open(files: Files, options: Options, *, is_parquet: bool) -> Opened:
    with needs_extra("arrow"):  # Imported here, so that the table of formats needs no pyarrow.
        from agnoload.formats.arrow.parquet import open_tables
    return open_tables(files, options, is_parquet)
