"""Speaks for a card in the tests of tune. What befalls a candidate is in the name of its library.

A name such as "1.2,0.9;1.0" gives speedups: commas part workloads, and semicolons one timing from the next.
Arguments: the card's SM, and a folder in which each worker leaves its process id and its requests.
"""

import json
import os
import signal
import sys
import time
from collections import Counter
from pathlib import Path

sm, folder = int(sys.argv[1]), Path(sys.argv[2])
(folder / f"{os.getpid()}.pid").touch()


def reply(**message):
    print(json.dumps(message), flush=True)


def times(library, earlier, turns):
    timings = library.partition(": ")[0].removesuffix(" noisy").split(";")
    speedups = timings[min(earlier, len(timings) - 1)].split(",")
    jitter = 1.3 if "noisy" in library else 1.001
    return {
        f"workload{index}": [(100 * float(speedup) * jitter ** (-1) ** turn, 100) for turn in range(turns)]
        for index, speedup in enumerate(speedups)
    }


if (folder / "no_card").exists():
    reply(error="torch sees no GPU")
    sys.exit()
reply(name="Stand-in", sm=sm)
timed, poisoned, is_prepared = Counter(), False, False
for line in sys.stdin:
    request = json.loads(line)
    job, library = request["job"], Path(request["library"]).name
    with (folder / "requests").open("a") as log:
        print(job, request["kernel"], library, file=log)
    befalls = library.partition(": ")[2] or library  # as in "1.2: check fails"
    if befalls == f"{job} hangs":
        time.sleep(600)
    if befalls == f"{job} crashes":
        os.kill(os.getpid(), signal.SIGKILL)
    poisoned |= befalls == f"{job} poisons"
    if poisoned or befalls == f"{job} fails":
        reply(fault="illegal access" if poisoned else "out: 3 of 8 wrong", usable=not poisoned)
    elif job != "time":
        is_prepared |= job == "prepare"
        reply(fault=None, usable=True)
    else:
        assert is_prepared
        reply(
            fault=None, usable=True, times=times(library, timed[request["kernel"], library], request["turns"])
        )
        timed[request["kernel"], library] += 1
