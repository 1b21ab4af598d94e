"""A command for the launcher that starts at once, records how it was started, and ends as its flags say."""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--env-id")
parser.add_argument("--seed", type=int)
parser.add_argument("--num-seeds", type=int, default=1)
parser.add_argument("--bytes-per-seed", type=int, help="without it, it cannot train seeds together")
parser.add_argument("--most-seeds", type=int, default=1000, help="in one process")
parser.add_argument("--fail-seed", type=int)
parser.add_argument("--gate", help="wait until this file exists")
parser.add_argument("--stubborn", action="store_true", help="ignore SIGTERM")
parser.add_argument("--stop-status", type=int, default=143)
args, others = parser.parse_known_args()

if os.getenv("CLEANRL_DESCRIBE"):
    with open("questions", "a") as questions:
        print(sys.argv, file=questions)
    if not args.bytes_per_seed:
        sys.exit("error: this script trains one seed at a time")
    print("some other line", json.dumps(vars(args)), sep="\n")
    sys.exit()

seeds = range(args.seed, args.seed + args.num_seeds)
folders = {seed: Path(os.environ["CLEANRL_RUN_DIR"].replace("{seed}", str(seed))) for seed in seeds}


def checkpoint(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(0.2)
    for folder in folders.values():
        (folder / "checkpoint").touch()
    sys.exit(args.stop_status)


signal.signal(signal.SIGTERM, signal.SIG_IGN if args.stubborn else checkpoint)
start = vars(args) | {"others": others, "pid": os.getpid(), "cores": sorted(os.sched_getaffinity(0))} | os.environ
for seed, folder in folders.items():
    with open(folder / "starts", "a") as starts:
        print(json.dumps(start | {"seed": seed, "resumed": (folder / "checkpoint").exists()}), file=starts)
while args.gate and not os.path.exists(args.gate):
    time.sleep(0.02)
for seed, folder in folders.items():
    if args.num_seeds > 1 and seed != args.fail_seed:
        (folder / "result.json").write_text("{}")
if args.fail_seed in seeds:
    print(*range(100), sep=" lines\n")
    sys.exit("the last words")
