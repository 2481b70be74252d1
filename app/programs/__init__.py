"""Recording an outside program, unchanged. `docs/programs.md` is the manual; start at `code.py`."""
