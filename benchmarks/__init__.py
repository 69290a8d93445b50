"""Times attngen and its peers on one GPU. Run `python -m benchmarks --help` from the repository's root.

The parts also serve a script of your own:

    from benchmarks.rows import ROWS
    from benchmarks.timing import device_microseconds

    workload = ROWS["P1"].build()
    print(device_microseconds({"attngen": workload.ours["attngen"], "fa3": workload.peers["fa3"]()}))
"""
