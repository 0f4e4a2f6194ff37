"""Checks the gradients of any implementation: `write` makes a case, and `judge` compares results.

The case is a whole model, or with --attention the attention operation alone. docs/checking.md
describes the files and the measure. The exit status is 0 for a pass, 2 for a mismatch and 1 for an
error.
"""

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from runs import INSTALL, ROOT, add_trainer_flag

sys.path.insert(0, str(ROOT / "data"))
try:
    import attention_case
    import judge
    import torch
    from notes import Problem, one_line, printable
    from staging import staged_new
except ImportError as missing:
    sys.exit(f"error: {missing}; {INSTALL}")


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """argparse would exit with 2, which here means a mismatch."""
        raise Problem(f"{message}; see `{self.prog} --help`")


def make_parser(for_attention: bool) -> Parser:
    parser = Parser(description=__doc__, allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True)

    other_flags = (
        "Other flags, such as --arch, -t, -b, --window and --doc-mask, are the trainer's. "
        "The default model is a small Llama. `write --attention --help` lists that case's flags."
    )
    writing = commands.add_parser(
        "write",
        help="write a case, with the reference's results",
        usage="%(prog)s DIR [FLAGS...]",
        description=None if for_attention else other_flags,
        allow_abbrev=False,
    )
    writing.add_argument("folder", type=Path, metavar="DIR", help="a new or empty folder")
    writing.add_argument("--attention", action="store_true", help="a case for attention alone")
    writing.add_argument("--device", default="cpu", help="PyTorch's, for the reference [cpu]")
    if for_attention:
        attention_case.add_flags(writing)
    else:
        exact = "compute RoPE's angles as the trainer does, and not in fp32 as transformers does"
        writing.add_argument("--float64-angles", action="store_true", help=exact)
        add_trainer_flag(writing)

    judging = commands.add_parser("judge", help="compare your results with the reference's")
    judging.add_argument("folder", type=Path, metavar="DIR", help="the case")
    judging.add_argument("file", type=Path, metavar="FILE", help="your results, as safetensors")
    precision = "that you computed in [the least precise dtype in FILE]"
    judging.add_argument("--precision", choices=list(judge.TOLERANCES), help=precision)
    tolerance = "for a tensor's relative L2 error [that of the precision]"
    judging.add_argument("--tolerance", type=float, metavar="X", help=tolerance)
    left_out = "a result that you do not have, such as lse; repeat the flag for more"
    judging.add_argument("--without", action="append", default=[], metavar="NAME", help=left_out)
    return parser


def write(args: argparse.Namespace, trainer_flags: list[str]) -> None:
    try:
        torch.zeros(1, dtype=torch.float64, device=args.device)
    except Exception as error:
        raise Problem(f"PyTorch cannot use --device {args.device}: {one_line(error)}") from error
    with staged_new(args.folder) as partial:
        if args.attention:
            task = attention_case.write(partial, args)
        else:
            import model_case  # only this needs transformers, which is slow to import

            task = model_case.write(partial, args, trainer_flags)
    print(printable(f"wrote {args.folder}\n{task}"))
    print(printable(f"Then run: python {sys.argv[0]} judge {args.folder} FILE"))


def main() -> int:
    parser = make_parser(for_attention="--attention" in sys.argv)
    args, other_flags = parser.parse_known_args()
    if other_flags and (args.command == "judge" or args.attention):
        parser.error(f"unknown flags: {' '.join(other_flags)}")
    if other_flags and sys.argv[2].startswith("-"):  # a flag's value would be taken for DIR
        parser.error("give DIR first, and then the flags")
    if args.command == "write":
        write(args, other_flags)
        return 0
    passes = judge.judge(args.folder, args.file, args.precision, args.tolerance, args.without)
    return 0 if passes else 2


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (Problem, OSError, RuntimeError, ImportError) as problem:  # PyTorch raises the third
        sys.exit(f"error: {printable(problem)}")
