"""Running a scenario. Start at `execute.py`, then `run.py`, `scheduler.py` and `ledger.py`."""
