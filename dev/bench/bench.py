"""Benchmarks beside PyTorch, on the same cores or GPU. Prints Markdown tables.

The contenders take turns, for several rounds. A figure is the median over the rounds. A ratio is
taken within each round, and is given as the median with the range in brackets.
"""

import argparse
import json
import math
import os
import platform
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from runs import LAYOUTS, ROOT, measure, random_text, train

K = 1024
MODELS = {"tiny": (2, 128, 2, 256), "d12": (12, 768, 12, 50257)}
STEPS = [("tiny", 4 * K), ("tiny", 16 * K), ("tiny", 128 * K), ("d12", K)]
SMOLLM2 = {"layers": 30, "channels": 576, "heads": 9, "kv-heads": 3, "hidden": 1536, "vocab": 49152}
SMOLLM2_FLAGS = " ".join(["--arch llama", *(f"--{flag} {size}" for flag, size in SMOLLM2.items())])
SMOLLM2_WEIGHTS = 134_515_008
NOISY = 1.15  # a ratio whose largest value is over this times its smallest decides nothing
AVX2_LIMITS = ["ONEDNN_MAX_CPU_ISA", "DNNL_MAX_CPU_ISA", "MKL_ENABLE_INSTRUCTIONS"]

Figures = list[float]  # of one turn: the seconds, and then any others


def row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def heading(title: str, *columns: str) -> None:
    print(f"\n{title}\n")
    row(*columns)
    print("|---" * len(columns) + "|")


def take_turns(
    contenders: dict[str, Callable[[], Figures]], rounds: int
) -> dict[str, list[Figures]]:
    """Every second round runs backwards, so that a drift in the machine's speed favours no one."""
    results: dict[str, list[Figures]] = {name: [] for name in contenders}
    for turn in range(rounds):
        for name in list(contenders)[:: -1 if turn % 2 else 1]:
            results[name].append(contenders[name]())
    return results


def medians(turns: list[Figures]) -> Figures:
    return [median(values) for values in zip(*turns)]


def speed_up(ours: list[Figures], *others: list[Figures], style: str = "{:.2f}×") -> str:
    """The seconds of the fastest of the others over ours, round by round."""
    others = tuple(turns for turns in others if not math.isnan(turns[0][0]))
    if not others:
        return "none"
    ratios = [min(turn[0] for turn in theirs) / mine[0] for mine, *theirs in zip(ours, *others)]
    middle, low, high = map(style.format, (median(ratios), min(ratios), max(ratios)))
    if len(ratios) == 1:
        return f"{middle} (one round)"
    remark = ", too noisy to tell" if max(ratios) > NOISY * min(ratios) else ""
    return f"{middle} ({low}–{high}){remark}"


def processor() -> str:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"(.*?)\s*: (.*)", info.read_text() if info.exists() else ""))
    if "model name" not in fields:
        return platform.processor() or platform.machine()
    return (
        f"{fields['model name']} (family {fields.get('cpu family')}, model {fields.get('model')})"
    )


class Bench:
    def __init__(self, args: argparse.Namespace):
        self.args, self.on_cpu = args, args.device == "cpu"
        self.precisions = args.precision if self.on_cpu else ["bf16"]
        if args.avx2:
            self.precisions = ["fp32"]
        self.step_precision = self.precisions[0]
        if args.avx2:
            os.environ |= dict.fromkeys(AVX2_LIMITS, "AVX2") | {"ATEN_CPU_CAPABILITY": "avx2"}
        probe = [args.python, "-c", "import torch, transformers"]
        self.has_peer = subprocess.run(probe, capture_output=True).returncode == 0
        self.results: list[dict[str, Any]] = []
        print(f"On {processor()}, limited to AVX2." if args.avx2 else f"On {processor()}.")
        print(f"Medians of {args.rounds} rounds, with a ratio's range in brackets.")
        if not self.has_peer:
            print(f"skipped: PyTorch, since {args.python} lacks torch or transformers")

    def program(self, precision: str, name: str) -> str:
        build = f"build/{'avx2' if self.args.avx2 else self.args.device}-{precision}"
        settings = [f"DEVICE={self.args.device}", f"PRECISION={precision}", f"BUILD={build}"]
        settings += ["CPU_FLAGS=-march=x86-64-v3"] * self.args.avx2
        measure(["make", "-j4", "-C", str(ROOT), *settings, f"{build}/{name}"])
        return str(ROOT / build / name)

    def peer(self, kind: str, *job: object) -> tuple[Figures, float]:
        """Its two figures and its peak resident memory; the figures are NaN if it cannot run."""
        if not self.has_peer:
            return [math.nan] * 2, math.nan
        return self.run_script("peer.py", kind, self.args.device, *job)

    def run_script(self, name: str, *job: object) -> tuple[Figures, float]:
        words = [self.args.python, str(Path(__file__).with_name(name)), json.dumps(job)]
        output, resident = measure(words)
        if isinstance(result := json.loads(output.splitlines()[-1]), str):
            print(f"skipped: {name} with {job}: {result}", file=sys.stderr)
            return [math.nan] * 2, math.nan
        return result, resident

    def attention(self) -> None:
        ours: dict[str, list[str]] = {"Ours": []}
        peers = {"PyTorch flash": "FLASH_ATTENTION"}
        shapes = [(16 * K, 2, 64), (128 * K, 2, 64), (16 * K, 2, 128)]
        if not self.on_cpu:
            ours["--atomic-dq"], peers["PyTorch cuDNN"] = ["atomic"], "CUDNN_ATTENTION"
            probe = measure([self.program("bf16", "dev/bench/attention"), "1", "1"])[0]
            ours |= {"--attention ampere": ["ampere"]} if "hopper" in probe else {}
            shapes = [(16 * K, 32, 64), (16 * K, 16, 128), (128 * K, 4, 64), (128 * K, 2, 128)]
        shapes = list(dict.fromkeys((min(t, self.args.tokens), *rest) for t, *rest in shapes))
        title = "Causal attention in GFLOP/s: forward and backward together (and each)."
        columns = [*ours, *peers, "Speed-up"] + ["Peak", "Ours of peak"] * self.on_cpu
        heading(title, "Precision", "Tokens × heads × size", *columns)
        for precision in self.precisions:
            for shape in shapes[: 1 if self.args.quick else None]:
                self.attention_row(precision, shape, ours, peers)

    def attention_row(
        self, precision: str, shape: Any, ours: dict[str, list[str]], peers: dict[str, str]
    ) -> None:
        tokens, heads, size = shape
        unit = tokens * (tokens + 1) / 2 * heads * size / 1e9
        command = [self.program(precision, "dev/bench/attention"), *map(str, shape)]

        def run_ours(words: list[str]) -> Figures:
            times = list(map(float, re.findall(r"ward +(\S+) s", measure(command + words)[0])))
            return [sum(times), *times]

        def run_peer(backend: str) -> Figures:
            times = self.peer("attention", precision, shape, backend)[0]
            return [sum(times), *times]

        def run_peak() -> Figures:
            """The seconds that these FLOPs would take."""
            output = measure([self.program(precision, "dev/bench/peak")])[0]
            return [14 * unit / float(output.split()[0])]

        contenders: dict[str, Callable[[], Figures]] = {"peak": run_peak} if self.on_cpu else {}
        contenders |= {name: partial(run_ours, words) for name, words in ours.items()}
        contenders |= {name: partial(run_peer, backend) for name, backend in peers.items()}
        turns = take_turns(contenders, self.args.rounds)
        cells = [
            f"{14 * unit / both:.0f} ({4 * unit / forward:.0f}, {10 * unit / backward:.0f})"
            for both, forward, backward in (medians(turns[name]) for name in [*ours, *peers])
        ]
        cells.append(speed_up(turns["Ours"], *(turns[name] for name in peers)))
        if self.on_cpu:
            cells.append(f"{14 * unit / medians(turns['peak'])[0]:.0f}")
            cells.append(speed_up(turns["Ours"], turns["peak"], style="{:.0%}"))
        row(precision, f"{tokens} × {heads} × {size}", *cells)

    def step(self) -> None:
        title = f"A step in {self.step_precision}: seconds, and peak MiB."
        names = ["Ours", "Ours, -r 2", "PyTorch"]
        if not self.args.quick:
            names.append("torch.compile")
        ratios = "Speed-up over the faster PyTorch", "Attention's share of our step"
        heading(title, "Model", "Tokens", *names, *ratios)
        trainer = self.program(self.step_precision, "train_gpt_cp")

        def steps_of(tokens: int) -> int:
            if not self.on_cpu or tokens <= 4 * K:
                return 3
            return 2 if tokens <= 16 * K else 1

        def run_ours(model: str, tokens: int, recompute: int) -> Figures:
            flags = f"-e {model} -t {tokens} -x {steps_of(tokens)} -r {recompute}"
            run = train(trainer, flags, random_text(tokens))
            memory = run.resident_mib if self.on_cpu else run.log[-1]["peak_bytes"] / 2**20
            seconds = [line["seconds"] for line in run.log]
            kernels = run.named("attention forward")[0] + run.named("attention backward")[0]
            return [min(seconds), memory, sum(span["dur"] for span in kernels) / 1e6 / sum(seconds)]

        def run_peer(model: str, tokens: int, compiled: bool) -> Figures:
            job = self.step_precision, MODELS[model], tokens, steps_of(tokens), compiled
            (seconds, on_gpu), resident = self.peer("step", *job)
            return [seconds, on_gpu or resident]

        cases = STEPS[1:2] if self.args.quick else STEPS
        cases = cases if self.on_cpu else [("d12", 32 * K)]
        for case in dict.fromkeys((model, min(t, self.args.tokens)) for model, t in cases):
            contenders = [partial(run_ours, *case, recompute) for recompute in (0, 2)]
            contenders += [partial(run_peer, *case, compiled) for compiled in (False, True)]
            turns = list(take_turns(dict(zip(names, contenders)), self.args.rounds).values())
            results = list(map(medians, turns))
            cells = [f"{seconds:.3g} s, {memory:.0f}" for seconds, memory, *_ in results]
            row(*case, *cells, speed_up(turns[0], *turns[2:]), f"{results[0][2]:.0%}")
            self.results.append({"model": case[0], "tokens": case[1], "results": results})

    def lengths(self, *wanted: int) -> list[int]:
        return sorted(
            {min(tokens, self.args.tokens) for tokens in wanted[: 1 if self.args.quick else None]}
        )

    def peer_figures(self, kind: str, *job: object) -> Figures:
        return self.peer(kind, *job)[0]

    def seconds_at(self, limit: str, amount: float) -> Figures:
        """The time of these FLOPs at the `peak`, or of these bytes at the `bandwidth`."""
        output = measure([self.program(self.step_precision, f"dev/bench/{limit}")])[0]
        return [amount / 1e9 / float(output.split()[0])]

    def generation(self) -> None:
        title = f"SmolLM2-135M's shape in {self.step_precision}: the seconds of a generated token."
        peers = ["transformers", "Speed-up", "llama.cpp", "Speed-up"]
        heading(title, "Prompt", "Token", "Ours", *peers, "Ours of the memory's bandwidth")
        with tempfile.TemporaryDirectory() as folder:
            for tokens in (0, 32):
                for prompt in self.lengths(K, 4 * K, 32 * K):
                    self.generation_row(Path(folder), prompt, tokens)

    def generation_row(self, folder: Path, prompt: int, tokens: int) -> None:
        """Without `tokens` it times the first token. Only short prompts are run for that."""
        if tokens == 0 and prompt > self.args.first_token_limit:
            return
        precision = self.step_precision
        (folder / "prompt").write_bytes(random_text(prompt - 1))
        program = self.program(precision, "dev/bench/decode" if tokens else "train_gpt_cp")
        flags = f"{SMOLLM2_FLAGS} -t {prompt + tokens + 2} -g {tokens + 2} --temperature 0".split()

        def run_ours() -> Figures:
            output = measure([program, *flags, f"--prompt-file={folder}/prompt"])[0]
            first, later = re.findall(r"took (\S+) s, and each later one (\S+) ms", output)[0]
            return [float(later) / 1e3 if tokens else float(first)]

        job = precision, SMOLLM2, prompt, tokens

        def run_llama_cpp() -> Figures:
            if not self.on_cpu or prompt > K:  # it always runs the prompt, which takes it minutes
                return [math.nan]
            return self.run_script("peer_llama_cpp.py", str(folder / "model.gguf"), *job)[0]

        contenders = {"ours": run_ours, "llama.cpp": run_llama_cpp}
        contenders["transformers"] = partial(self.peer_figures, "generate", *job)
        if tokens and self.on_cpu:
            cache = prompt * SMOLLM2["layers"] * 2 * SMOLLM2["kv-heads"] * 64
            read = (SMOLLM2_WEIGHTS + cache) * (2 if precision == "bf16" else 4)
            contenders["bandwidth"] = partial(self.seconds_at, "bandwidth", read)
        turns = take_turns(contenders, self.args.rounds)
        cells = [f"{medians(turns['ours'])[0]:.3g}"]
        for peer in ("transformers", "llama.cpp"):
            cells += [f"{medians(turns[peer])[0]:.3g}", speed_up(turns["ours"], turns[peer])]
        limit = [turns["bandwidth"]] if "bandwidth" in turns else []
        cells.append(speed_up(turns["ours"], *limit, style="{:.0%}"))
        row(prompt, "later" if tokens else "first", *cells)

    def model(self) -> None:
        title = f"A step of SmolLM2-135M's shape in {self.step_precision}, in seconds."
        heading(title, "Tokens", "Ours", "PyTorch", "Speed-up", "Ours of peak")
        trainer = self.program(self.step_precision, "train_gpt_cp")
        for tokens in self.lengths(2 * K, 8 * K):
            steps = 2 if tokens <= 2 * K else 1
            pairs = tokens * (tokens + 1) / 2
            flops = (
                6 * SMOLLM2_WEIGHTS * tokens + 14 * pairs * SMOLLM2["channels"] * SMOLLM2["layers"]
            )

            def run_ours(tokens: int = tokens, steps: int = steps) -> Figures:
                run = train(trainer, f"{SMOLLM2_FLAGS} -t {tokens} -x {steps}", random_text(tokens))
                return [min(line["seconds"] for line in run.log)]

            job = self.step_precision, SMOLLM2, tokens, steps, False
            contenders: dict[str, Callable[[], Figures]] = {"ours": run_ours}
            contenders["peer"] = partial(self.peer_figures, "step", *job)
            if self.on_cpu:
                contenders["peak"] = partial(self.seconds_at, "peak", flops)
            turns = take_turns(contenders, self.args.rounds)
            cells = [f"{medians(turns[name])[0]:.3g}" for name in ("ours", "peer")]
            of_peak = speed_up(turns["ours"], turns["peak"], style="{:.0%}") if self.on_cpu else ""
            row(tokens, *cells, speed_up(turns["ours"], turns["peer"]), of_peak)

    def layouts(self) -> None:
        tokens = min(32 * K, self.args.tokens)
        self.two_ranks(f"one document of {tokens} tokens", "", random_text(tokens), LAYOUTS)

    def documents(self) -> None:
        tokens = min(64 * K, self.args.tokens)
        text = bytearray(random_text(tokens, 512))
        text[tokens // 8 : tokens * 5 // 8] = random_text(tokens // 2 - 1)
        title = f"a document of {tokens // 2} tokens among as many in documents of about 512"
        layouts = {name: LAYOUTS[name] for name in ("ring, zigzag", "ring, striped", "balanced")}
        self.two_ranks(title, "--doc-mask", bytes(text), layouts)

    def two_ranks(self, data: str, mask: str, text: bytes, layouts: dict[str, str]) -> None:
        trainer = self.program(self.step_precision, "train_gpt_cp")
        title = f"tiny on {data}, on 2 ranks against one rank with both cores."
        heading(title, "Scheme", "Seconds", "Efficiency", "MiB sent", "Each rank's waiting")

        def run_layout(layout: str) -> Figures:
            flags = f"-t {len(text) - 1} {mask} -x 1 {layout} --cp {2 if layout else 1}"
            run = train(trainer, flags, text, 2 if layout else 1)
            seconds = run.log[0]["seconds"]
            waits = [sum(span["dur"] for span in spans) / 1e6 for spans in run.named("wait")]
            return [seconds, run.log[0]["cp_bytes"] / 2**20, *(wait / seconds for wait in waits)]

        layouts = {"one rank": ""} | layouts
        turns = take_turns(
            {n: partial(run_layout, f) for n, f in layouts.items()}, self.args.rounds
        )
        row("one rank", f"{medians(turns['one rank'])[0]:.2f}", "", "", "")
        for name in list(layouts)[1:]:
            seconds, sent, *waits = medians(turns[name])
            efficiency = speed_up(turns[name], turns["one rank"], style="{:.0%}")
            waiting = ", ".join(f"{wait:.0%}" for wait in waits)
            row(name, f"{seconds:.2f}", efficiency, f"{sent:.0f}", waiting)


def main() -> None:
    parts = ["attention", "step", "model", "generation", "layouts", "documents"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--quick", action="store_true", help="tiny at 16K, without torch.compile")
    parser.add_argument("--rounds", type=int, default=3, help="[3]")
    parser.add_argument("--avx2", action="store_true", help="limit both sides to AVX2, in fp32")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    precisions = ["bf16", "fp32"]
    uses = "attention runs in each, and the steps in the first"
    parser.add_argument("--precision", nargs="+", choices=precisions, default=precisions, help=uses)
    parser.add_argument("--tokens", type=int, default=128 * K, help="the longest sequence")
    limit = "the longest prompt that `generation` really runs; one of 32K takes many minutes [4096]"
    parser.add_argument("--first-token-limit", type=int, default=4 * K, help=limit)
    parser.add_argument("--python", default=sys.executable, help="the one with PyTorch")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the steps of tiny")
    args = parser.parse_args()
    if args.rounds < 1 or args.avx2 and args.device != "cpu":
        parser.error("--rounds must be 1 or more, and --avx2 needs --device cpu")
    if args.quick:
        args.tokens, args.precision = min(args.tokens, 16 * K), args.precision[:1]
    bench = Bench(args)
    for part in args.only:
        getattr(bench, part)()
    if args.plot:
        plot([result for result in bench.results if result["model"] == "tiny"], args.plot)


def plot(steps: list[dict[str, Any]], path: Path) -> None:
    from figures import figure, label_powers_of_two, save

    canvas, (speed, memory) = figure(2)
    lengths = [step["tokens"] for step in steps]
    names = ["ours", "ours, -r 2", "PyTorch", "torch.compile"][: len(steps[0]["results"])]
    for i, name in enumerate(names):
        style = "o-" if i < 2 else "s--"
        speed.semilogy(
            lengths, [s["tokens"] / s["results"][i][0] for s in steps], style, label=name
        )
        memory.plot(lengths, [s["results"][i][1] for s in steps], style)
    speed.set(title="Tokens a second")
    memory.set(title="Peak resident MiB", ylim=0)
    for axes in (speed, memory):
        label_powers_of_two(axes, "sequence length")
    speed.legend()
    save(canvas, path)


if __name__ == "__main__":
    main()
