"""Compares the default learning rate and warm-up with other values, by the last validation loss.

All flags but its own go to the trainer, and must name validation data. For example:

    PYTHONPATH=dev python dev/bench/sweep.py -i train.txt -j val.txt -t 256 -b 4 --channels 192
"""

import argparse
import itertools
import json
import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from runs import add_trainer_flag, log_path, measure, read_log


def numbers(text: str) -> list[float]:
    return [float(word) for word in text.split(",")]


def run(command: list[str]) -> tuple[float, dict[str, str]]:
    """Returns the loss on all the validation data, and the settings that the trainer used."""
    with tempfile.TemporaryDirectory() as folder:
        measure([*command, "--threads", "1", "-v", "0", "-m", "0", "-o", folder])
        settings = json.loads(Path(folder, "run_settings.json").read_bytes())
        return read_log(log_path(Path(folder)))[-1]["val_loss"], settings


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--rates", type=numbers, default=[0.5, 1, 2, 4], help="times the default [0.5,1,2,4]")
    add("--warmups", type=numbers, default=[0.5, 1, 2], help="times the default [0.5,1,2]")
    add_trainer_flag(parser)
    args, flags = parser.parse_known_args()
    command = [args.trainer, *flags]

    default_loss, default = run(command)
    print(
        f"{default_loss:.3f}  -l {default['lr']} -u {default['warmup']} (the default)", flush=True
    )
    others = [
        ["-l", f"{rate * float(default['lr']):.3g}", "-u", f"{warmup * int(default['warmup']):.0f}"]
        for rate, warmup in itertools.product(args.rates, args.warmups)
        if (rate, warmup) != (1, 1)
    ]
    best_loss = default_loss
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        results = pool.map(run, [command + other for other in others])
        for other, (loss, _) in zip(others, results):
            print(f"{loss:.3f}  {' '.join(other)}", flush=True)
            best_loss = min(best_loss, loss)
    print(f"The default is {default_loss - best_loss:.3f} nats above the best.")


if __name__ == "__main__":
    main()
