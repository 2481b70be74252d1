"""Recording an outside program, unchanged. Start at `program.py`, or `docs/programs.md`."""
