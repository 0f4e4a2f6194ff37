"""Runs a step in every scheme and layout, and shows what differs: bytes, memory and balance."""

import argparse
import statistics

from runs import EOT, LAYOUTS, Run, random_text, train

MODEL = "--layers 1 --channels 128 --heads 8"
TILE = 128 * 128


def work(run: Run) -> tuple[float, list[float]]:
    """The tiles that a step must wait for, and those of each rank, over a rank's ideal share.

    The log's cp_imbalance is the work that the step waits for, over the mean rank's work.
    """
    blocks = [[span["args"] for span in spans] for spans in run.named("attention forward")]
    ideal = sum(block["pairs"] for mine in blocks for block in mine) / TILE / len(blocks)
    shares = [sum(block["tiles"] for block in mine) / ideal for mine in blocks]
    return run.log[0]["cp_imbalance"] * statistics.mean(shares), shares


def mebibytes(runs: list[Run], key: str) -> str:
    """The different values of that key in the log, in the order of the runs."""
    values = [f"{run.log[0][key] / 2**20:.1f}" for run in runs]
    return ", ".join(dict.fromkeys(values))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trainer")
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--ranks", type=int, default=4, choices=[2, 4, 8])
    args = parser.parse_args()
    masks = {
        "causal": ("", 0),
        f"documents of {args.tokens // 4}": (f"--doc-mask --eot {EOT}", args.tokens // 4),
        "documents of 256": (f"--doc-mask --eot {EOT}", 256),
        "window of 512": ("--window 512", 0),
    }
    layouts = LAYOUTS | (
        {"Ulysses 2 in a ring": "--cp-layout zigzag --ulysses 2"} if args.ranks > 2 else {}
    )

    print(f"{MODEL} -t {args.tokens} --cp {args.ranks}. Work is in tiles, over the ideal:")
    print("what the step waits for, and in brackets what each rank does.\n")
    print(f"| Scheme | MiB sent | MiB allocated | {' | '.join(masks)} |\n" + "|---" * 7 + "|")
    losses: dict[str, list[float]] = {name: [] for name in masks}
    for name, layout in layouts.items():
        cells, runs = [], []
        for mask, (flags, document) in masks.items():
            flags += f" {MODEL} -t {args.tokens} -x 1 --cp {args.ranks} {layout}"
            run = train(args.trainer, flags, random_text(args.tokens, document), args.ranks)
            waited, each = work(run)
            cells.append(f"**{waited:.2f}** ({' '.join(f'{share:.1f}' for share in each)})")
            losses[mask].append(run.log[0]["loss"])
            runs.append(run)
        sent, allocated = mebibytes(runs, "cp_bytes"), mebibytes(runs, "peak_bytes")
        print(f"| {name} | {sent} | {allocated} | {' | '.join(cells)} |", flush=True)
    spread = max(max(values) / min(values) - 1 for values in losses.values())
    print(f"\nUnder each mask, the losses differ by at most {spread:.0e} of their value.")


if __name__ == "__main__":
    main()
