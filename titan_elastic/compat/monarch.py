"""What the controller needs of Monarch that Monarch has no public call for."""

import os
from collections.abc import Mapping
from typing import Any

import monarch.actor
from monarch._rust_bindings.monarch_hyperactor.config import reload_config_from_env


def configure_from_environment(variables: Mapping[str, str]) -> None:
    """Sets environment variables, and has Monarch read them.

    Monarch takes its TLS files only from the environment, and reads that when it is imported.
    """
    os.environ.update(variables)
    reload_config_from_env()


async def this_host_quietly() -> Any:
    """Returns Monarch's host mesh for this machine, once it is ready.

    Monarch announces its own log file on stderr meanwhile, and has no setting to stop that.
    """
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        mesh = monarch.actor.this_host()
        await mesh.initialized
        return mesh
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
