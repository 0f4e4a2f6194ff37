"""Turns text and conversations into token shards for train_gpt_cp.

A text file is one document, and so is each row of JSON, CSV, Parquet or a data set. Files may be
compressed. A .npy file holds ids already. Conversations become packed shards with loss masks, by
the tokenizer's chat template. data/README.md has recipes.
"""

import argparse
import codecs
import gc
import json
import math
import re
import shlex
import signal
import sys
from pathlib import Path

if __name__ == "__main__":  # until there are files to remove, Ctrl-C just ends the process
    signal.signal(signal.SIGINT, signal.SIG_DFL)

try:
    from files import Unreadable
    from mixture import Mixture
    from notes import Problem, print_notes, printable, warn
    from shards import Split
    from sources import Sources
    from staging import locked, staged
    from vocabulary import Vocabulary
except ImportError as missing:
    requirements = Path(__file__).resolve().parents[1] / "dev/requirements.txt"
    sys.exit(f"error: {missing}; activate the tools' environment, or pip install -r {requirements}")

LONGEST_PACK = 1 << 26


def report_inputs(names: list[str], train: Split, mixture: Mixture) -> None:
    shown = 50
    rows = [(train.by_input[i], name, mixture.passes[i]) for i, name in enumerate(names)]
    if rest := rows[shown:]:
        rows[shown:] = [(sum(row[0] for row in rest), f"{len(rest):,} more sources", 0)]
    print("training tokens by source:")
    for tokens, name, passes in rows:
        repeats = f", in {passes:,} passes" if passes > 1 else ""
        print(f"{tokens:>18,} {tokens / max(train.total, 1):6.1%}  {printable(name)}{repeats}")


def write_shards(args: argparse.Namespace, mixture: Mixture, folder: Path) -> None:
    layout = mixture.vocabulary, args.shard_size, mixture.packed_length(), mixture.has_masks()
    train, val = Split(folder / "train", *layout), Split(folder / "val", *layout)
    for split, documents in ((train, mixture.train_documents()), (val, mixture.val_documents())):
        for corpus, entry in documents:
            split.add(corpus, entry)
        split.close()
        cut = f"a text that is longer than --pack {split.pack} was cut into several documents"
        warn(cut, f"the {split.name} split", split.cut_texts)
    if train.total + val.total == 0:
        print_notes()
        raise Problem(f"there is no text to keep in {', '.join(args.inputs[:10])}")

    train.report()
    val.report()
    report_inputs(args.inputs, train, mixture)
    print("A model learns to use no more context than its documents have.")
    print_notes()
    if train.total == 0:
        print("warning: the train split is empty; see --val and --val-fraction", file=sys.stderr)
    if val.total == 0 and (args.val or args.val_fraction):
        print("warning: the val split is empty, as there is too little data", file=sys.stderr)


def prepare(args: argparse.Namespace, folder: Path) -> None:
    """Writes everything into the folder."""
    vocabulary = Vocabulary(args.tokenizer, args.eot)
    if not 0 <= vocabulary.eot < vocabulary.size:
        raise Problem(f"{args.tokenizer} needs an --eot from 0 to {vocabulary.size - 1}")
    record = vocabulary.record()
    if args.chat_template:
        vocabulary.use_chat_template(args.chat_template.read_text("utf-8-sig"))
    sources = Sources(args, vocabulary)
    mixture = Mixture(args, sources, folder)
    try:
        mixture.tokenize()
    except Unreadable as first:
        raise sources.all_faults(first) from first
    if sources.has_used_template and sources.template.end_of_turn() is None:
        warn("no token ends an answer, so generation will not stop there", "the chat template")
    write_shards(args, mixture, folder)

    vocabulary.write_table(folder / "tokenizer.bin")
    if vocabulary.tokenizer:
        vocabulary.save(folder / "tokenizer")
    if sources.has_used_template or args.chat_template:
        record["tokenizer_template"] = json.dumps(vocabulary.chat_template)
    if vocabulary.document_start != vocabulary.eot:  # the trainer's --eot starts a document
        record["tokenizer_eot"] = str(vocabulary.document_start)
    (folder / "shards.json").write_text(json.dumps(record, indent=2) + "\n")


def count(text: str) -> int:
    if not (found := re.fullmatch(r"([1-9]\d*)([KMG]?)", text.upper())):
        raise argparse.ArgumentTypeError(f"'{text}' is not a count such as 4096, 128K or 1G")
    return int(found[1]) * {"": 1, "K": 2**10, "M": 2**20, "G": 2**30}[found[2]]


def count_or_zero(text: str) -> int:
    return 0 if text == "0" else count(text)


def lengths(text: str) -> list[int]:
    return [count_or_zero(word) for word in text.split(",")]


def weights(text: str) -> list[float]:
    values = [float(word) for word in text.split(",")]
    if not all(0 < value < math.inf for value in values):
        raise argparse.ArgumentTypeError("each weight must be above 0, as in 3,1 or 0.7,0.3")
    return values


def parse_arguments(words: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="a file, folder or glob, or a data set: hf:NAME")
    add("--tokenizer", required=True, help="bytes, or a Hugging Face name, folder or .json")
    add("--out", required=True, type=Path, metavar="DIR")
    add("--val", nargs="+", default=[], metavar="INPUT", help="inputs for validation")
    add("--val-fraction", type=float, default=0.05, help="else this share of the tokens [0.05]")
    add("--cut", type=count, metavar="N", help="cut text into documents of about N characters")
    add("--field", help="the one with the text or the messages [by its name]")
    add("--format", choices=["text", "json", "csv", "tsv"], help="of the files [by their names]")
    add("--skip-bad", action="store_true", help="leave out files and rows that cannot be used")
    add("--encoding", help="of files without a byte-order mark [utf-8]")
    add("--config", help="a data set's configuration")
    add("--split", default="train", help="a data set's split [train; under --val, validation]")
    add("--eot", type=int, metavar="ID", help="[the tokenizer's end of text; 0 for bytes]")
    add(
        "--special-as-text",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="keep a special token in the data as text [yes]",
    )
    add("--chat-template", type=Path, metavar="FILE", help="in Jinja [the tokenizer's]")
    add(
        "--pack",
        type=count_or_zero,
        metavar="N",
        help="put whole documents into sequences of N; 0 does not [conversations: the longest]",
    )
    add("--weights", type=weights, metavar="W,W", help="each input's share of the tokens")
    add(
        "--min-length",
        type=lengths,
        default=[0],
        metavar="N[,N]",
        help="leave out documents with fewer tokens; one number, or one for each input",
    )
    add("--max-tokens", type=count, metavar="N", help="stop after about N training tokens")
    add("--shard-size", type=count, default=1 << 27, metavar="N", help="tokens a file [128M]")
    args = parser.parse_args(words)
    if args.weights and not len(args.weights) == len(args.inputs) == len(set(args.inputs)):
        parser.error("--weights needs one number for each input, and no input twice; quote a glob")
    if len(args.min_length) not in (1, len(args.inputs)):
        parser.error("--min-length needs one number, or one for each input; quote a glob")
    if args.pack and not 2 <= args.pack <= LONGEST_PACK:
        parser.error(f"--pack is from 2 to {LONGEST_PACK >> 20}M")
    if not 0 <= args.val_fraction <= 1 or args.shard_size >= 1 << 31:
        parser.error("--val-fraction is from 0 to 1, and --shard-size is below 2G")
    try:
        codecs.lookup(args.encoding or "utf-8")
    except LookupError as unknown:
        parser.error(str(unknown))
    return args


def main() -> None:
    args = parse_arguments(sys.argv[1:])
    with locked(args.out):
        for pattern in ("shards.json", "tokenizer.bin", "tokenizer", "train_*.bin", "val_*.bin"):
            for old in args.out.glob(pattern):
                raise Problem(f"{old} is there already; choose another --out, or delete it")
        with staged(args.out) as partial:
            prepare(args, partial)
    print("Train with:", printable(shlex.join(["-i", str(args.out)])))


if __name__ == "__main__":
    try:
        main()
    except (Problem, OSError, UnicodeError) as problem:
        print(f"error: {printable(problem)}", file=sys.stderr)
        status = 1
    else:
        status = 0
    gc.collect()  # Arrow can hang at exit if an unfinished Parquet reader is still alive
    sys.exit(status)
