"""Makes the launcher that the key `launcher` names."""

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import Launcher, Request
from titan_elastic.controller.launchers.listed import Listed
from titan_elastic.controller.launchers.slurm import slurm_launcher


def open_launcher(name: str, request: Request) -> Launcher:
    """It may block, and raises ConfigError if that launcher cannot work."""
    if name == "hosts":
        return Listed(request)
    if name == "slurm":
        return slurm_launcher(request)
    assert name == "kubernetes", name
    try:
        from titan_elastic.controller.launchers.kubernetes import Kubernetes
    except ModuleNotFoundError as error:
        raise ConfigError(f'launcher = "kubernetes": {error}. Run pip install kubernetes') from None
    return Kubernetes(request)
