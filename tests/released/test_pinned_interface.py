"""Every released key, command, flag, import and name is still there, and means the same."""

import ast
import json
import re

import pytest
import yaml
from pinned_runs import HERE, PINS, ROOT, Workspace


@pytest.fixture(params=PINS, ids=lambda pin: pin.name)
def released(request):
    return json.loads((request.param / "interface.json").read_text())


@pytest.fixture(scope="module")
def space(tmp_path_factory):
    with Workspace(tmp_path_factory.mktemp("interface"), ROOT) as space:
        yield space


@pytest.fixture(scope="module")
def today(space):
    return json.loads(space.python(HERE / "interface.py"))


@pytest.fixture(scope="module")
def string_literals():
    trees = (ast.parse(file.read_text()) for file in ROOT.glob("titan_elastic/**/*.py"))
    nodes = (node for tree in trees for node in ast.walk(tree))
    return {node.value for node in nodes if isinstance(node, ast.Constant)}


def test_keys_keep_their_types_defaults_and_choices(released, today):
    for name, old in released["keys"].items():
        new = today["keys"][name]
        assert (name, new["type"], new["default"]) == (name, old["type"], old["default"])
        assert set(new["choices"]) >= set(old["choices"]), name


def test_commands_keep_their_arguments_and_require_no_new_one(released, today):
    for command, old in released["commands"].items():
        new = today["commands"][command]
        kept = {name: each for name, each in new.items() if name in old or each["required"]}
        assert kept == old, command


def test_public_names_keep_their_parameters_and_require_no_new_one(released, today):
    for name, old in released["imports"].items():
        new = today["imports"][name]
        assert new[: len(old)] == old, name
        assert all("=" in added or added.startswith("*") for added in new[len(old) :]), name


def test_environment_variables_are_still_named_by_the_code(released, string_literals):
    scripts = "".join(script.read_text() for script in ROOT.glob("scripts/*.sh"))
    in_scripts = set(re.findall(r"\$\{?(\w+)", scripts))
    assert set(released["environment"]) - string_literals - in_scripts == set()


def test_the_kubernetes_port_keeps_its_name(released, string_literals):
    objects = yaml.safe_load_all((ROOT / "configs/kubernetes/workers.yaml").read_text())
    [deployment] = [each for each in objects if each["kind"] == "Deployment"]
    ports = deployment["spec"]["template"]["spec"]["containers"][0]["ports"]
    assert released["kubernetes_port"] in [port["name"] for port in ports]
    assert released["kubernetes_port"] in string_literals


def test_version_and_credentials_work(space):
    assert re.fullmatch(r"\d+\.\d+\S*\n", space.command("--version"))
    folder = space.folder / "elsewhere"
    assert space.command("credentials", TITAN_ELASTIC_CREDENTIALS=folder) == f"{folder}\n"
    assert (folder / "authority.pem").is_file()
