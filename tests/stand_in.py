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
parser.add_argument("--fail-seed", type=int)
parser.add_argument("--gate", help="wait until this file exists")
parser.add_argument("--stubborn", action="store_true", help="ignore SIGTERM")
parser.add_argument("--stop-status", type=int, default=143)
args = parser.parse_args()
folder = Path(os.environ["CLEANRL_RUN_DIR"])


def checkpoint(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(0.5)
    (folder / "checkpoint").touch()
    sys.exit(args.stop_status)


signal.signal(signal.SIGTERM, signal.SIG_IGN if args.stubborn else checkpoint)
start = vars(args) | {"pid": os.getpid(), "cores": sorted(os.sched_getaffinity(0)), "variables": dict(os.environ)}
with open(folder / "starts", "a") as starts:
    print(json.dumps(start | {"resumed": (folder / "checkpoint").exists()}), file=starts)
while args.gate and not os.path.exists(args.gate):
    time.sleep(0.02)
if args.seed == args.fail_seed:
    print(*(f"line {i}" for i in range(100)), sep="\n")
    sys.exit("the last words")
