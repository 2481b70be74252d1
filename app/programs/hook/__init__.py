"""This folder goes on a recorded program's PYTHONPATH, so it must hold nothing else to import."""
