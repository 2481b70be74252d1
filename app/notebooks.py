"""How results show in Jupyter. The classes belong to lower layers, which know nothing of it."""

from typing import Any

from simledger.studies.documents import markdown
from simledger.studies.study import Study


def install() -> None:
    displays: dict[Any, Any] = {Study: markdown}
    for kind, display in displays.items():
        kind._repr_markdown_ = display
