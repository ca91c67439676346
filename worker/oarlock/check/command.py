"""Starts a process for each GPU, prints what they find, and names the one that stops."""

import argparse
import json
import multiprocessing
import os
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import get_args

from oarlock.check.reports import Done, Finding, Stage
from oarlock.core.errors import OarlockError
from oarlock.core.settings import Device, Settings
from oarlock.launch.transport import transport_environment

_HEADS = 16
_MODEL = {
    "model_type": "llama",
    "dtype": "bfloat16",
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 2048,
    "num_hidden_layers": 2,
    "num_attention_heads": _HEADS,
    "num_key_value_heads": 4,
}
_STARTING = Stage("starting", "see that nvidia-smi lists it, and that its driver has CUDA 13")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--gpus", type=int, help="how many to check, from the first (default: all that are visible)")
    parser.add_argument("--device", choices=get_args(Device), help="(default: cuda if there is a GPU)")
    parser.add_argument("--share-gpu", action="store_true", help="run every rank on one GPU, which only tests them")
    parser.add_argument("--hang-seconds", type=float, default=120, help="how long a stage may take (default: 120)")


def run(args: argparse.Namespace) -> int:
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
        Path(scratch, "config.json").write_text(json.dumps(_MODEL))
        settings = _settings(args, Path(scratch))
        spawn, pipes = multiprocessing.get_context("spawn"), []
        for rank in range(settings.gpus):
            ours, theirs = spawn.Pipe(duplex=False)
            process = spawn.Process(target=_check_rank, args=(settings, rank, theirs), daemon=True)
            process.start()
            theirs.close()
            pipes.append(ours)
            stack.callback(process.join)
            stack.callback(process.kill)  # NCCL's teardown can wait for ever on a graph that captured it.
        names = [rank_name(settings, rank) for rank in range(settings.gpus)]
        faults = 0
        for text, advice in findings(pipes, names, args.hang_seconds):
            print(f"FAILED: {text}\n  Try: {advice}." if advice else text, flush=True)
            faults += advice is not None
    print(f"{faults} of the checks failed." if faults else "All checks passed.")
    return int(faults > 0)


def rank_name(settings: Settings, rank: int) -> str:
    return f"GPU {rank}" if settings.device == "cuda" and not settings.share_gpu else f"rank {rank}"


def findings(pipes: Sequence[Connection], names: Sequence[str], hang_seconds: float) -> Iterator[Finding]:
    """Until every rank is done, or one has stopped."""
    stages = {pipe: [_STARTING] for pipe in pipes}
    while stages:
        if not (ready := wait(list(stages), hang_seconds)):
            # The others wait for whichever has got least far.
            last = min(stages.values(), key=len)
            stuck = ", ".join(names[pipes.index(pipe)] for pipe, begun in stages.items() if len(begun) == len(last))
            yield Finding(f"{stuck} hung for {hang_seconds:g} s while {last[-1].doing}", last[-1].advice)
            return
        for pipe in [pipe for pipe in stages if pipe in ready]:
            try:
                report = pipe.recv()
            except EOFError:
                report = Done("its process died")
            if isinstance(report, Stage):
                stages[pipe].append(report)
            elif isinstance(report, Finding):
                yield report
            elif report.error:
                stage = stages[pipe][-1]
                yield Finding(f"{names[pipes.index(pipe)]} stopped while {stage.doing}: {report.error}", stage.advice)
                return
            else:
                del stages[pipe]


def _settings(args: argparse.Namespace, model: Path) -> Settings:
    import torch

    visible = torch.cuda.device_count()
    device: Device = args.device or ("cuda" if visible else "cpu")
    gpus = max(visible, 1) if args.gpus is None else args.gpus
    if not 1 <= gpus <= _HEADS:
        raise OarlockError(f"--gpus {gpus} must be from 1 to {_HEADS}")
    if device == "cuda" and visible < (needed := 1 if args.share_gpu else gpus):
        raise OarlockError(f"{visible} of {needed} GPUs are visible; see nvidia-smi and CUDA_VISIBLE_DEVICES")
    return Settings(
        model=str(model),
        gpus=gpus,
        device=device,
        share_gpu=args.share_gpu,
        random_weights="bf16",
        max_streams=1,
        max_context=128,
        step_tokens=64,
        speculation="off",
    )


def _check_rank(settings: Settings, rank: int, pipe: Connection) -> None:
    threads = max(len(os.sched_getaffinity(0)) // settings.gpus, 1)
    os.environ.update(transport_environment(rank, settings.share_gpu), OMP_NUM_THREADS=str(threads))
    from oarlock.check.rank import check_rank  # Only now: torch reads the environment as it is imported.

    check_rank(settings, [rank_name(settings, each) for each in range(settings.gpus)], rank, pipe.send)
