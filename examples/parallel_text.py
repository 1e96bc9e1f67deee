"""The data and the plan that the training examples share: pairs of texts, split into words."""

import argparse
import ast
import itertools
import re
import sysconfig
from collections import Counter
from pathlib import Path

import agnoload as ag

PAD, BOS, EOS, UNKNOWN = range(4)


def make_parser(description):
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add("files", nargs="*", type=Path, metavar="FILE", help="inputs and targets, one text a line")
    add("--pack", action="store_true", help="several examples a row, in one shape")
    add("--steps", type=int, default=300)
    add("--max-tokens", type=int, default=2048, help="of a global step, on each side")
    add("--max-length", type=int, default=64, help="longer texts are cut, and counted")
    add("--max-shapes", type=int, default=4)
    add("--row-multiple", type=int, default=4, help="a multiple of the number of devices")
    add("--vocab-size", type=int, default=2000)
    add("--width", type=int, default=64, help="of the model")
    return parser


def load(args):
    """The examples, each `{"inputs": ids, "targets": ids}`, and their plan."""
    source = encode(read_pairs(args.files) if args.files else library_pairs(), args.vocab_size)
    return source, make_plan(source, args)


def make_plan(source, args):
    lengths = {name: [len(example[name]) for example in source] for name in ("inputs", "targets")}
    options = {
        "max_tokens": args.max_tokens,
        "row_multiple": args.row_multiple,
        "too_long": "truncate",
        "keep_last": True,
        "num_steps": args.steps,
    }
    if args.pack:
        return ag.pack(lengths, row_length=args.max_length, **options)
    return ag.bucket(lengths, max_length=args.max_length, max_shapes=args.max_shapes, **options)


def read_pairs(files):
    if len(files) != 2:
        raise SystemExit(f"Pass two text files, inputs and targets, or none. Got {len(files)}.")
    inputs, targets = map(read_lines, files)
    if len(inputs) != len(targets):
        raise SystemExit(
            f"{files[0]} has {len(inputs):,} lines, but {files[1]} has {len(targets):,}. "
            "Line n of one must be the pair of line n of the other."
        )
    return list(zip(inputs, targets, strict=True))


def read_lines(path):
    try:
        # Only \n ends a line: a stray \r or \u2028 in one file would shift every pair after it.
        with path.open(encoding="utf-8", newline="\n") as file:
            return list(file)
    except (OSError, UnicodeDecodeError) as error:
        raise SystemExit(f"Cannot read {path} as UTF-8 text: {error}") from None


def library_pairs():
    """Functions of Python's standard library: their first lines, and their docstring's first."""
    pairs = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py")):
        text = path.read_text(encoding="utf-8")
        lines = text.split("\n")
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef) and (docstring := ast.get_docstring(node)):
                code = [lines[node.lineno - 1], *lines[node.body[0].end_lineno : node.end_lineno]]
                pairs.append(("\n".join(code[:3]), docstring.split("\n")[0]))
    return pairs


class Vocabulary:
    """Numbers the commonest words. For real work, use a subword tokeniser: `agnoload prepare`."""

    def __init__(self, pairs, size):
        counts = Counter(word for pair in pairs for text in pair for word in words_of(text))
        common = counts.most_common(size - UNKNOWN - 1)
        self.ids = {word: number for number, (word, _) in enumerate(common, UNKNOWN + 1)}
        self.words = {number: word for word, number in self.ids.items()}

    def encode(self, pairs):
        def numbered(text):
            return [*(self.ids.get(word, UNKNOWN) for word in words_of(text)), EOS]

        return [{"inputs": numbered(left), "targets": numbered(right)} for left, right in pairs]

    def decode(self, tokens):
        """The text up to the first EOS."""
        said = itertools.takewhile(lambda token: token != EOS, tokens)
        return " ".join(self.words.get(token, "<unk>") for token in said)


def words_of(text):
    return re.findall(r"[^\W_]+|[^\w\s]", text.lower())


def encode(pairs, vocab_size):
    return Vocabulary(pairs, vocab_size).encode(pairs)


def is_shown(step, plan):
    """Whether to print a step's loss: the first, the last and about twenty between."""
    return step % max(len(plan) // 20, 1) == 0 or step == len(plan) - 1
