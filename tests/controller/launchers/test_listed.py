"""Hosts that are listed in the TOML, or added while the job runs."""

import pytest

from titan_elastic.config import ConfigError
from titan_elastic.controller.launchers.base import DEFAULT_PORT, Request
from titan_elastic.controller.launchers.listed import Listed


def test_a_host_is_added_once_and_none_is_if_one_is_malformed(tmp_path):
    launcher = Listed(Request(tmp_path, "", 1, ["a"], "", [], ""))
    with pytest.raises(ConfigError, match="--host: write 'c:port' as HOST or HOST:PORT"):
        launcher.add(["c", "c:port"])

    assert launcher.add([f"a:{DEFAULT_PORT}", "b", "b"]) == [
        ("a", False),
        ("b", True),
        ("b", False),
    ]
    assert [worker.name for worker in launcher.poll()] == ["a", "b"]
