"""Which interface a host picks."""

import socket
from types import SimpleNamespace

import psutil
import pytest

from titan_elastic.config import ConfigError
from titan_elastic.ipc import network


@pytest.fixture(autouse=True)
def two_networks(monkeypatch):
    addresses = {"lo": "127.0.0.1", "eth0": "192.0.2.5", "ib1": "10.1.2.3"}
    found = {k: [SimpleNamespace(family=socket.AF_INET, address=v)] for k, v in addresses.items()}
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: found)
    monkeypatch.setattr(network, "_default_route", lambda: "eth0")


@pytest.mark.parametrize(
    "choice", ["ib1", "10.1.2.3", "10.1.0.0/16", "10.1.9.9/16", "ib0, ib1, eth0", "10.2.0.0/16,ib1"]
)
def test_the_first_name_address_or_subnet_that_the_host_has_counts(choice):
    assert network.find_interface(choice) == network.Interface("ib1", "10.1.2.3")


def test_only_a_controller_may_lack_the_trainers_network():
    assert network.find_controllers_interface("ib0").name == "eth0"
    with pytest.raises(ConfigError, match=r"'ib0' is not .* has lo \(127"):
        network.find_interface("ib0")
