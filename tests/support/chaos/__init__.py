"""Fault injection for elastic jobs of real processes.

python -m tests.support.chaos         # injects faults, and checks that nothing goes wrong
python -m tests.support.chaos.calm    # injects none, and checks that none is reported
"""
