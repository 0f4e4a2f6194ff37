"""Draws the guide's pictures, from the product's layout code and from real runs: draw.py BUILD."""

import subprocess
import sys
from itertools import chain, pairwise
from typing import Any

import numpy as np
from figures import RANK_COLOURS, figure, label_powers_of_two, save
from matplotlib.colors import ListedColormap
from matplotlib.patches import Patch, Rectangle
from runs import LAYOUTS, ROOT, random_text, train

BUILD = sys.argv[1]
TRAINER = f"{BUILD}/train_gpt_cp"
KINDS = ["contiguous", "zigzag", "striped"]
RANKS = len(RANK_COLOURS)
RANK_NAMES = {f"rank {rank}": colour for rank, colour in enumerate(RANK_COLOURS)}
DONE = "#bbbbbb"


def pairs(kind: str, ranks: int, tokens: int) -> Any:
    """The columns that blocks.c prints."""
    command = [f"{BUILD}/dev/pictures/blocks", str(KINDS.index(kind)), str(ranks), str(tokens)]
    return np.loadtxt(subprocess.check_output(command, text=True).splitlines(), dtype=int).T


def grid(axes: Any, cells: Any, colours: list[str], lines: tuple[int, int], **labels: str) -> None:
    """A cell is an index into `colours`, or -1 for none. `lines` spaces those down and across."""
    palette = ListedColormap(["#f2f2f2", *colours])
    rows, columns = cells.shape
    box = 0, columns, rows, 0
    axes.imshow(cells, cmap=palette, vmin=-1, vmax=len(colours) - 1, extent=box, aspect="auto")
    axes.hlines(range(0, rows, lines[0]), 0, columns, "white", linewidth=1)
    axes.vlines(range(0, columns, lines[1]), 0, rows, "white", linewidth=1)
    axes.set(xticks=[], yticks=[], **labels)
    axes.spines[:].set_visible(False)


def legend(canvas: Any, colours: dict[str, str]) -> None:
    patches = [Patch(color=colour, label=name) for name, colour in colours.items()]
    canvas.legend(handles=patches, loc="outside lower center", ncols=len(patches), frameon=False)


def tiles() -> Any:
    canvas, (naive, flash) = figure(2, height=4.4)
    query, key, *_ = pairs("contiguous", 1, 48)
    seen = np.zeros((48, 48), dtype=int)
    seen[query, key] = 1
    in_tile = np.kron(seen.reshape(6, 8, 6, 8).sum((1, 3)), np.ones((8, 8), dtype=int))
    cells = np.where(in_tile == 0, -1, seen)
    cells[32:40, 16:24] = 2
    colours = {"computed, then masked": "#bbccee", "computed": "#4477aa", "in memory": "#ee7733"}
    names = {"xlabel": "keys", "ylabel": "queries"}
    grid(naive, seen, ["#f8c8ad", "#ee7733"], (48, 48), **names)
    naive.set_title("Naive: all the scores at once, masked or not")
    grid(flash, cells, list(colours.values()), (8, 8), title="Flash: a tile at a time", **names)
    legend(canvas, {"skipped": "#f2f2f2"} | colours)
    return canvas


def ring() -> Any:
    canvas, axes = figure(RANKS, 2, height=4.7)
    centres = np.array([(-1, 1), (1, 1), (1, -1), (-1, -1)])  # of the ranks, clockwise
    ranks = np.arange(RANKS)
    blocks = np.full((RANKS, RANKS), -1)
    for step, (panel, scores) in enumerate(zip(axes, axes[RANKS:])):
        owners = (ranks - step) % RANKS
        for rank, (x, y) in enumerate(centres):
            for name, owner, bottom in (("Q", rank, y), ("KV", owners[rank], y - 0.5)):
                panel.add_patch(Rectangle((x - 0.5, bottom), 1, 0.47, color=RANK_COLOURS[owner]))
                label = f"{name}{owner}"
                panel.text(x, bottom + 0.22, label, ha="center", va="center", color="white")
            way = (centres[(rank + 1) % RANKS] - (x, y)) / 2
            if step + 1 < RANKS:
                tail = (x + 0.6 * way[0], y + (0.6 * way[1] or -0.27))
                panel.arrow(*tail, *(0.8 * way), width=0.03, color="k", length_includes_head=True)
        action = "attend, and send KV on" if step + 1 < RANKS else "attend"
        panel.set(title=f"Step {step}: {action}", xlim=(-1.7, 1.7), ylim=(-1.7, 1.7), aspect=1)
        panel.title.set_fontsize(9)
        panel.axis("off")
        blocks[blocks >= 0] = RANKS
        blocks[ranks, owners] = ranks
        grid(scores, blocks, [*RANK_COLOURS, DONE], (1, 1), aspect="equal")
        scores.set_xticks(ranks + 0.5, [f"KV{rank}" for rank in ranks])
        scores.set_yticks(ranks + 0.5, [f"Q{rank}" for rank in ranks])
    legend(canvas, RANK_NAMES | {"scores of an earlier step": DONE})
    return canvas


def layouts() -> Any:
    canvas, axes = figure(3, 2, height=6.2)
    for kind, whole, by_step in zip(KINDS, axes, axes[3:]):
        query, key, mine, theirs, i, j = pairs(kind, RANKS, 32)
        mask, steps = np.full((2, 32, 32), -1)
        mask[query, key] = steps[8 * mine + i, 8 * ((mine - theirs) % RANKS) + j] = mine
        grid(whole, mask, RANK_COLOURS, (1, 1), title=kind, xlabel="keys", ylabel="queries")
        grid(by_step, steps, RANK_COLOURS, (8, 8), xlabel="the same pairs, by ring step")
        by_step.set_xticks(range(4, 32, 8), range(RANKS))
        by_step.set_yticks(range(4, 32, 8), [f"rank {rank}" for rank in range(RANKS)])
    legend(canvas, RANK_NAMES)
    return canvas


def traces() -> Any:
    canvas, axes = figure(1, 2, height=4, sharex=True)
    colours = {"other layers": "#bbbbbb", "attention": "#4477aa", "wait": "#cc3311"}
    colours["transfer"] = "#228833"
    for kind, timeline in zip(KINDS, axes):
        flags = f"--layers 1 -t 16K -x 20 --cp 2 --cp-layout {kind}"
        run = train(TRAINER, flags, random_text(16384), 2)
        # Other programs slow a rank down, so this draws the step with the least time in attention.
        steps = list(pairwise(span["ts"] for span in run.named("data")[0]))
        kernels = [span for span in chain(*run.spans) if span["name"].startswith("attention")]
        busy = [sum(span["dur"] for span in kernels if a <= span["ts"] < b) for a, b in steps]
        start, end = steps[np.argmin(busy)]
        for rank, spans in enumerate(run.spans):
            for span in (span for span in spans if start <= span["ts"] < end):
                name = "transfer" if "bytes" in span["args"] else span["name"].split()[0]
                bar = (span["ts"] - start) / 1e3, span["dur"] / 1e3
                lane = (rank + 0.3, 0.15) if name == "transfer" else (rank - 0.35, 0.6)
                timeline.broken_barh([bar], lane, facecolor=colours.get(name, "#bbbbbb"))
        timeline.set_yticks([0, 1], ["rank 0", "rank 1"])
        timeline.set(title=kind, ylim=(1.6, -0.5))
    axes[1].set_xlabel("milliseconds: one layer at 16K tokens, forward and then backward")
    legend(canvas, colours)
    return canvas


def ulysses() -> Any:
    canvas, axes = figure(3)
    token, head = np.indices((16, 8))
    stages = {
        "Before: my tokens, all heads": token // 4,
        "Attention: all tokens, my heads": head // 2,
        "After: my tokens again": token // 4,
    }
    for panel, (title, holder) in zip(axes, stages.items()):
        grid(panel, holder, RANK_COLOURS, (1, 1), title=title, xlabel="heads", ylabel="tokens")
    legend(canvas, RANK_NAMES)
    return canvas


def megatron() -> Any:
    """Two ranks, first as TP with SP, and then as CP."""
    canvas, axes = figure(3, 2, height=4.6)
    token, width = np.indices((16, 8))
    query, _, mine, *_ = pairs("zigzag", 2, 16)
    zigzag = np.zeros((16, 8), dtype=int)
    zigzag[query] = mine[:, None]
    holders = [token // 8, width // 4, width // 4, zigzag, zigzag, zigzag]
    parts = [("norm and residual", "channels"), ("attention", "heads"), ("MLP", "its width")] * 2
    for i, (panel, holder, (title, across)) in enumerate(zip(axes, holders, parts)):
        names = {"title": f"{'CP' if i > 2 else 'TP with SP'}: {title}", "xlabel": across}
        grid(panel, holder, RANK_COLOURS[:2], (1, 1), ylabel="tokens", **names)
    legend(canvas, {"rank 0": RANK_COLOURS[0], "rank 1": RANK_COLOURS[1]})
    return canvas


def balanced() -> Any:
    canvas, (work, keys) = figure(1, 2, height=5, sharex=True)
    lengths = [2500, 16000, 1500, 3000, 8000, 1768]
    command = [f"{BUILD}/dev/pictures/fetches", str(RANKS), *map(str, lengths)]
    lines = subprocess.check_output(command, text=True).splitlines()
    rank, token, is_own = np.loadtxt(lines, dtype=int).T
    tokens = np.arange(sum(lengths))
    owner = np.zeros_like(tokens)
    owner[token[is_own == 1]] = rank[is_own == 1]
    seen = np.concatenate([np.arange(1, length + 1) for length in lengths])
    for r, colour in enumerate(RANK_COLOURS):
        work.fill_between(tokens, 0, seen, where=owner == r, color=colour, linewidth=0)
        for user in range(RANKS):
            has = np.isin(tokens, token[rank == user]) & (owner == r)
            half = 0.38 if user == r else 0.1
            keys.fill_between(tokens, user - half, user + half, has, color=colour, linewidth=0)
    work.set(
        title="Who holds each token", ylabel="keys that it sees", xlim=(0, len(tokens)), ylim=0
    )
    keys.set_title("Each rank's own keys (thick) and fetched keys (thin), in their owner's colour")
    keys.set_yticks(range(RANKS), [f"rank {r}" for r in range(RANKS)])
    keys.set(xlabel="position in a sequence of six documents", ylim=(RANKS - 0.5, -0.5))
    legend(canvas, RANK_NAMES)
    return canvas


def scaling() -> Any:
    canvas, (sent, held) = figure(2)
    degrees = [2, 4, 8]
    for name, style in (("ring, zigzag", "o-"), ("Ulysses", "+:"), ("Megatron, all-gather", "x--")):
        flags = f"--layers 1 --heads 8 -t 16K -x 1 {LAYOUTS[name]} --cp"
        steps = [train(TRAINER, f"{flags} {p}", random_text(16384), p).log[0] for p in degrees]
        for axes, key in ((sent, "cp_bytes"), (held, "peak_bytes")):
            axes.plot(degrees, [step[key] / 2**20 for step in steps], style, label=name)
    for axes, title in ((sent, "Sent by a rank in a step"), (held, "Allocated by a rank")):
        axes.set(title=title, ylabel="MiB", ylim=0)
        label_powers_of_two(axes, "ranks that share 16K tokens")
    held.legend()
    return canvas


if __name__ == "__main__":
    for picture in (tiles, ring, layouts, traces, ulysses, megatron, balanced, scaling):
        save(picture(), ROOT / f"docs/pictures/{picture.__name__}.png")
