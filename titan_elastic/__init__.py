"""Drop-in fault tolerance for TorchTitan. Only `launch` and `FaultTolerance` are public."""

import os as _os
import sys as _sys
from collections.abc import Sequence as _Sequence
from pathlib import Path as _Path

from titan_elastic import cli as _cli
from titan_elastic.config import FaultTolerance
from titan_elastic.job_file import JobFile as _JobFile

__all__ = ["FaultTolerance", "launch"]


def launch(trainer_class: type, args: _Sequence[str] | None = None) -> int:
    """Runs a job on a subclass of `torchtitan.train.Trainer`, and returns the exit code.

    `args` are those of `titan-elastic run`, by default from the command line. Under torchrun this
    process is one rank; otherwise it is the controller, and the trainers import the class.
    """
    arguments = _sys.argv[1:] if args is None else args
    if "TORCHELASTIC_RUN_ID" not in _os.environ:
        return _cli.run(arguments, _importable_name(trainer_class))

    def train(job: _JobFile) -> int:
        from titan_elastic.titan import torchrun

        torchrun.run(job, trainer_class)
        return 0

    return _cli.with_job(arguments, train)


def _importable_name(trainer_class: type) -> str:
    module = _sys.modules[trainer_class.__module__]
    name = module.__spec__.name if module.__spec__ else None
    script = getattr(module, "__file__", None)
    if "<locals>" in trainer_class.__qualname__ or not (name or script):
        raise ValueError(f"define {trainer_class.__name__} at the top level of a module or script")
    if name is None:
        path = _Path(str(script)).resolve()
        search = filter(None, [str(path.parent), _os.environ.get("PYTHONPATH")])
        name, _os.environ["PYTHONPATH"] = path.stem, _os.pathsep.join(search)
    return f"{name}:{trainer_class.__qualname__}"
