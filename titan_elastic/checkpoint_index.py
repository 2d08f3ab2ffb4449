"""Private. Lists a checkpoint folder without torch, for the controller and for `status`."""

import re
from pathlib import Path


def newest_step(folder: Path) -> int | None:
    """Returns the step of the newest checkpoint that has been published there, if any."""
    names = (re.fullmatch(r"step-(\d+)", path.name) for path in folder.glob("step-*"))
    return max((int(name[1]) for name in names if name), default=None)
