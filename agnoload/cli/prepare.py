"""`agnoload prepare`: tokenise text files into a store."""

import argparse
import logging
import re
import shlex
from dataclasses import fields
from typing import Any

from agnoload.cli.parser import Add, Parser, add_storage_options, add_tokenizer, chosen, in_flags
from agnoload.core.checks import number_in
from agnoload.files.access import local_path
from agnoload.formats.store.reader import Store
from agnoload.preparing import Corpus, prepare, prepare_on_beam
from agnoload.preparing.corpus import FORMATS, MAX_RECORD_BYTES
from agnoload.preparing.running import SHARD_BYTES

DESCRIPTION = "Tokenise text into a store. If interrupted, it picks up where it stopped."
EXAMPLES = r"""examples:
  agnoload prepare books/*.txt -o books --tokenizer openai-community/gpt2 --eos
  agnoload prepare --parallel train.en train.de -o wmt --tokenizer spm.model --eos
  agnoload prepare pairs.tsv --text en --text de -o pairs --tokenizer bytes
  agnoload prepare alpaca.json --prompt instruction --prompt input --answer output \
      --separator '\n' -o alpaca --tokenizer tokenizer.json --eos
  agnoload prepare chats.jsonl --chat messages -o chats --tokenizer Qwen/Qwen2.5-0.5B-Instruct
  agnoload prepare 's3://corpus/web/*.jsonl.gz' -o s3://corpus/web-store --tokenizer gpt2.json \
      --eos --stop-after 100B --shard $SLURM_ARRAY_TASK_ID/64
"""
_MOST_SUMMED_UP = 10**7  # The lengths of more examples are not worth fetching for the summary.


def add_flags(parser: Parser) -> None:
    parser.epilog = EXAMPLES
    either = argparse.BooleanOptionalAction
    add: Add = parser.add_argument
    anywhere = "local or as a URL"
    add("files", nargs="+", metavar="FILE", help=f"a file, glob, folder or data set, {anywhere}")
    add("-o", "--output", required=True, metavar="STORE", help=f"the folder to write, {anywhere}")
    add("--overwrite", action="store_true", help="replace a store that is already there")
    add("-q", "--quiet", action="store_true", help="show no progress and no summary")
    add_storage_options(add)

    add = parser.add_argument_group("tokens").add_argument
    add_tokenizer(add)
    for role, verb in (("bos", "start"), ("eos", "end")):
        add(f"--{role}", action=either, help=f"{verb} each sequence with {role.upper()}")
        add(f"--{role}-token", metavar="TOKEN", help=f"{verb} it with this token instead")

    # The flags of these two groups are the fields of a `Corpus`.
    add = parser.group("features")
    add("--parallel", action=either, help="pair the files line by line, as inputs and targets")
    once = "a field to tokenise: once for tokens, twice for inputs and targets"
    add("--text", action="append", metavar="[FEATURE=]FIELD", help=once)
    several: dict[str, Any] = {"action": "append", "metavar": "FIELD"}
    add("--prompt", **several, help="comes before --answer or --chat; several are joined")
    add("--answer", **several, help="where loss_mask is 1; several give a feature each")
    add("--separator", type=_unescape, metavar="TEXT", help="put after each prompt")
    add("--chat", **several, help="a conversation; loss_mask is 1 on the assistant's turns")
    add("--chat-template", metavar="FILE", help="a Jinja file to use instead of the tokeniser's")
    add("--last-turn", action="store_true", help="train on the assistant's last turn only")
    add("--ignore", action="append", metavar="KEY", help="leave out this key of records and turns")

    add = parser.group("reading")
    add("--format", choices=FORMATS, help="override the detected format")
    numbered = "a table's columns are the fields 1, 2, ..."
    add("--no-header", dest="header", action="store_false", help=numbered)
    add("--delimiter", type=_unescape, metavar="CHAR", help="what separates a table's columns")
    add("--quoting", action=either, help="whether quotes wrap a table's texts")
    add("--encoding", metavar="NAME", help="of text files, such as cp1252 (default: UTF-8)")
    add("--split", help="of a folder or data set; for TFDS also 'train[:10%%]'")
    limit = f"refuse a longer line or record (default: {MAX_RECORD_BYTES >> 20} MiB)"
    add("--max-record-bytes", type=int, metavar="N", help=limit)

    add = parser.add_argument_group("large jobs").add_argument
    together = "be process I, from 0, of N that run this command and write one store"
    add("--shard", type=_shard, metavar="I/N", help=together)
    sample = "prepare only a seeded sample of files with this many tokens, such as 4M or 1e9"
    add("--stop-after", type=_count, metavar="TOKENS", help=sample)
    size = f"text in each shard (default: {SHARD_BYTES >> 20}Mi)"
    add("--shard-bytes", type=_count, default=SHARD_BYTES, metavar="N", help=size)
    flags = "run on Beam, with options such as --beam='--runner=FlinkRunner --flink_master=...'"
    add("--beam", nargs="?", const="", metavar="OPTIONS", help=flags)


def _shard(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not found or int(found[1]) >= int(found[2]):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not I/N with I from 0 to N - 1. Two processes are 0/2 and 1/2."
        )
    return int(found[1]), int(found[2])


def _count(text: str) -> int:
    if isinstance(count := number_in(text), int) and count > 0:
        return count
    raise argparse.ArgumentTypeError(f"{text!r} is no count. Write one like 4096, 1e9, 4M or 4Mi.")


def _unescape(text: str) -> str:
    return text.replace(r"\n", "\n").replace(r"\t", "\t")


def _features(given: list[str]) -> list[str] | dict[str, str]:
    if not any("=" in text for text in given):
        return given
    named = dict(text.split("=", 1) for text in given if "=" in text)
    if len(named) != len(given) or not all(named):
        raise ValueError(f"Give every --text a feature name of its own, or none: they are {given}.")
    return named


def run(arguments: argparse.Namespace) -> None:
    if "text" in arguments:
        arguments.text = _features(arguments.text)
    corpus = Corpus(**chosen(arguments, (field.name for field in fields(Corpus))))
    for role in ("bos", "eos"):
        if getattr(arguments, role) is False and getattr(arguments, f"{role}_token") is not None:
            raise ValueError(f"--no-{role} cannot go with --{role}-token. Pass one.")
    job = {
        "tokenizer": arguments.tokenizer,
        "bos": arguments.bos if arguments.bos_token is None else arguments.bos_token,
        "eos": arguments.eos if arguments.eos_token is None else arguments.eos_token,
        "overwrite": arguments.overwrite,
        **chosen(arguments, ["stop_after", "shard_bytes"]),
    }
    if arguments.beam is not None:
        _run_on_beam(corpus, job, arguments)
        # Only Beam's options may hold the credentials for a bucket, so that is not read back.
        is_local = local_path(arguments.output) is not None
        summary = _summary(Store(arguments.output)) if is_local else f"Wrote {arguments.output}"
    else:
        job |= chosen(arguments, ["shard", "storage_options"])
        try:
            store = prepare(corpus, arguments.output, progress=not arguments.quiet, **job)
        except KeyboardInterrupt:
            raise KeyboardInterrupt("Run the same command to pick up where it stopped.") from None
        except ValueError as error:  # Errors about splits come from `open_source`, in its terms.
            raise ValueError(in_flags(str(error), ["split"])) from error
        summary = _summary(store)
    if not arguments.quiet:
        print(summary)


def _run_on_beam(corpus: Corpus, job: dict[str, Any], arguments: argparse.Namespace) -> None:
    if arguments.beam.strip()[:2] not in ("", "--"):
        raise ValueError(
            f"--beam is followed by {arguments.beam!r}, which is not a pipeline option. Put the "
            "files first, and write options as --beam='--runner=...'."
        )
    if arguments.storage_options:
        raise ValueError("--storage-option cannot go with --beam. Give Beam's own options to that.")
    if arguments.shard:
        raise ValueError("--shard cannot go with --beam, which divides the work itself. Pass one.")
    # Beam logs a worker's traceback as well as raising its error, which is reported in full.
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: not record.exc_info and "Traceback" not in record.getMessage())
    logging.getLogger().addHandler(handler)
    try:
        options = shlex.split(arguments.beam)
        prepare_on_beam(corpus, arguments.output, options=options, **job)
    finally:
        logging.getLogger().removeHandler(handler)


def _summary(store: Store) -> str:
    lines = [f"Wrote {len(store):,} example{'s' * (len(store) > 1)} to {store.path}"]
    manifest = store.files.manifest
    for name in manifest.planned:
        tokens = sum(shard.values[name].shape[0] for shard in manifest.shards)
        lines.append(f"  {name}: {tokens:,} tokens")
        if len(store) <= _MOST_SUMMED_UP:
            lengths = store.lengths[name]
            lines[-1] += f", from {lengths.min():,} to {lengths.max():,} an example"
    lines += [f"  {name}: aligned with {leader}" for name, leader in store.aligned.items()]
    return "\n".join(lines)
