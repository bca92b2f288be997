"""Times each of Gangline's calls against the same call in Open MPI, through mpi4py.

Both libraries live in the same processes, which mpiexec starts, and take turns at each size. In a
turn the calls run back to back, and the slowest rank counts. A figure is the median turn's time for
one call. The TCP rows put each rank in a network namespace of its own, which takes root.

    python -m bench.peers --json peers.json
    python -m bench.peers --calls all_reduce --sizes 8 --ranks 2 --transports shm
    python -m bench.peers.report peers.json    # Markdown tables
    python -m bench.peers.chart peers.json     # the picture
"""
