"""Speaks for a card in the tests of verify. What befalls a kernel is in its name.

Arguments: the card's SM, and a folder in which each worker leaves its process id.
"""

import json
import os
import signal
import sys
import time
from pathlib import Path

sm, folder = int(sys.argv[1]), Path(sys.argv[2])
(folder / f"{os.getpid()}.pid").touch()


def reply(**message):
    print(json.dumps(message), flush=True)


def wait_for(count, pattern):
    while len(list(folder.glob(pattern))) < count:
        time.sleep(0.01)


if (folder / "card_is_gone").exists():
    sys.exit("no device")
if (folder / "exclusive").exists():
    try:
        (folder / "owner").touch(exist_ok=False)
    except FileExistsError:
        reply(error="the device is busy")
        sys.exit()

print("a library greets us\n42", flush=True)
reply(name="Stand-in", sm=sm, free_bytes=(1 if (folder / "nearly_full").exists() else 100) << 30)
poisoned = False
for name in sys.stdin:
    if name.startswith("time "):
        reply(
            microseconds={
                "blackwell": 300.0 if "slow" in name or (folder / "all_slow").exists() else 100.0,
                "portable": 250.0,
            }
        )
        continue
    if (folder / "all_wrong").exists():
        name += "wrong"
    if "hangs" in name:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        time.sleep(600)
    if "loses_the_card" in name:
        (folder / "card_is_gone").touch()
    if "crashes" in name or "loses_the_card" in name:
        print("last words", file=sys.stderr, flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if "meets" in name:
        (folder / f"{os.getpid()}.here").touch()
        wait_for(3, "*.here")
    poisoned |= "poisons" in name
    fault = "illegal access" if poisoned else "out: 3 of 8 wrong" + " " * 100_000 if "wrong" in name else None
    reply(fault=fault, usable=not poisoned)
