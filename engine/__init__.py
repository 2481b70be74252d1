"""Running a scenario. Start at `execute.py`, then `run.py`, `calls.py` and `ordering.py`."""
