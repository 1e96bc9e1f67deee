"""`prepare_on_beam`: the job of `prepare` as an Apache Beam pipeline."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING

from agnoload.core.extras import needs_extra
from agnoload.preparing.corpus import Corpus, PathLike
from agnoload.preparing.job import Job, warn_of

if TYPE_CHECKING:
    from apache_beam.options.pipeline_options import PipelineOptions

SHARD_BYTES = 256 << 20


def prepare_on_beam(
    corpus: Corpus | PathLike | Sequence[PathLike],
    output: PathLike,
    *,
    tokenizer: PathLike,
    bos: bool | str = False,
    eos: bool | str = False,
    overwrite: bool = False,
    options: "PipelineOptions | Sequence[str]" = (),
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Run `prepare` on Beam and wait for it: a sharded store, with the same examples in order.

    Paths may be of any file system that Beam has, such as gs:// or s3://. The tokeniser is loaded
    here and sent to the workers, which need agnoload and the same extras installed.

    Args:
        options: `PipelineOptions`, or a list of their flags, such as "--runner=DataflowRunner".
            With no runner, the pipeline runs in this process.
        shard_bytes: About how much text makes one shard. A worker holds that much in memory.
    """
    if not isinstance(shard_bytes, int) or shard_bytes < 1:
        raise ValueError(f"shard_bytes is {shard_bytes!r}. Pass a number of bytes, 1 or more.")
    if isinstance(options, str):
        raise ValueError(f"options is the string {options!r}. Pass a list with one flag an item.")
    with needs_extra("beam"):
        from agnoload.preparing.beam.paths import locate_on_beam
        from agnoload.preparing.beam.pipeline import Output, add_stages, empty_pipeline

    corpus = corpus if isinstance(corpus, Corpus) else Corpus(corpus)
    pipeline = empty_pipeline(options)
    folder = Output(str(locate_on_beam(output)), overwrite)
    folder.check()
    job = Job.of(corpus, tokenizer, bos=bos, eos=eos, locate_input=locate_on_beam)
    add_stages(pipeline, job, folder, shard_bytes)
    try:
        result = pipeline.run()
        result.wait_until_finish()
    except Exception as error:  # Each runner has its own way to wrap a worker's error.
        raise _cause_of(error) from error
    if result.state != "DONE":
        raise OSError(f"The pipeline ended as {result.state}, so {output} is as it was before.")
    with suppress(NotImplementedError):  # Not every runner reports counters.
        counted = {found.key.metric: found.result for found in result.metrics().query()["counters"]}
        warn_of(Counter({m.name: n for m, n in counted.items() if m.namespace == "agnoload"}))


def _cause_of(error: Exception) -> Exception:
    """The worker's own message, out of the traceback that a runner quotes."""
    text = str(error)
    quoted = re.findall(r"^([\w.]*(?:Error|Exception)): (.+)", text, re.MULTILINE)
    kind, message = quoted[0] if quoted else (type(error).__name__, text)
    message = re.sub(r" \[while running .*", "", message)
    if kind == "ValueError":
        return ValueError(message)
    return OSError(f"The Beam pipeline failed, and no store was published. {kind}: {message}")
