"""Trains many runs at once. It knows no model: all that it needs comes as a `Group`, which group.py defines.

plan.py turns cells and seeds into programs, from the estimates of cost.py. loop.py is the training of one run, and
mapping.py maps that, or any other function, over runs and devices. On a CPU, backend.py may put generated code in the
place of XLA's. running.py makes a program's calls, and saves their work on the way.
"""
