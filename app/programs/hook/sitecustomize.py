"""Python runs this as it starts inside a recorded program."""

import importlib.machinery
import os
import sys
from importlib import import_module

if __name__ == "sitecustomize" and "SIMLEDGER_PORT" in os.environ:
    import_module("_simledger_hook.start").install()
    _others = [folder for folder in sys.path if folder != os.path.dirname(__file__)]
    _users_own = importlib.machinery.PathFinder.find_spec("sitecustomize", _others)
    if _users_own and _users_own.origin:
        import_module("_simledger_hook.patching").load("sitecustomize", _users_own.origin)
