"""The scenario's figures."""

from typing import Any

ALL: dict[str, Any] = {}
