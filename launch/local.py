"""Run a command as several processes of one job on this machine, over loopback.

python launch/local.py -n 2 [--pin] [--gpus] -- jfeat train SOURCE --out RUN
"""

import argparse
import functools
import os
import shutil
import signal
import socket
import subprocess
import sys
import time

GRACE_SECONDS = 25  # for the others to stop once one has failed


def start(args: argparse.Namespace, index: int, port: int) -> subprocess.Popen[bytes]:
    env = {
        "JFEAT_COORDINATOR": f"127.0.0.1:{port}",
        "JFEAT_PROCESSES": str(args.processes),
        "JFEAT_PROCESS": str(index),
    }
    if args.gpus:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        env["CUDA_VISIBLE_DEVICES"] = visible.split(",")[index] if visible else str(index)
    pin = None
    if args.pin:
        cores = sorted(os.sched_getaffinity(0))
        pin = functools.partial(os.sched_setaffinity, 0, [cores[index % len(cores)]])
    return subprocess.Popen(args.command, env=os.environ | env, preexec_fn=pin)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("-n", "--processes", type=int, default=2)
    parser.add_argument("--pin", action="store_true", help="keep each process on a core of its own")
    parser.add_argument("--gpus", action="store_true", help="give each process a GPU of its own")
    parser.add_argument("command", nargs="+")
    args = parser.parse_args()
    if args.processes < 1 or not shutil.which(args.command[0]):
        parser.error("give one or more processes, and a command that exists")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    children = [start(args, index, port) for index in range(args.processes)]

    def stop(*_: object) -> None:
        for child in children:
            child.terminate()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    while None in (statuses := [child.poll() for child in children]) and not any(statuses):
        time.sleep(0.1)
    failure = next((status for status in statuses if status), 0)
    deadline = time.monotonic() + GRACE_SECONDS
    for child in children:
        try:
            child.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            child.kill()
            child.wait()
    return 128 - failure if failure < 0 else failure


if __name__ == "__main__":
    sys.exit(main())
