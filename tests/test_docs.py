"""Checks that the manual's tables are up to date, and that all it names and links to exists."""

import argparse
import ast
import dataclasses
import importlib
import importlib.util
import re
import runpy
import tomllib
from pathlib import Path

import pytest

import titan_elastic
from titan_elastic import FaultTolerance, cli

ROOT = Path(__file__).resolve().parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
# The changelog also names what is gone.
CURRENT_PAGES = [page for page in PAGES if page.name != "CHANGELOG.md"]
USERS_PAGES = [page for page in CURRENT_PAGES if page.name != "CONTRIBUTING.md"]
CODE_FOLDERS = "titan_elastic", "scripts", "configs", "benchmarks", "tests", ".ci", ".github"

# These tests run on TorchTitan 0.2.2, which lacks them.
NAMES_OF_0_4 = {
    "comm.backend",
    "training.num_tokens_per_microbatch_per_dp_rank",
    "training.num_tokens_per_train_step",
    "torchtitan_recipes.tests.models.llama3",
}
# Those of other programs, which our code has no need to name.
FOREIGN_NAMES = {
    *("PartitionTimeLimit", "KillWait", "GraceTime", "ImagePullBackOff"),
    *("waitForPodsReady", "recoveryTimeout", "0s", "restricted"),
    "dmesg",
    "hostNetwork",
    "nohup",
    "transformers",
    "xxh128sum",
}


def prose(page):
    """Returns the page without its code blocks, in which `#` and brackets mean other things."""
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """Returns the anchors that GitHub makes from the page's headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    """Yields the file and the anchor of each link or image that stays within the repository."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield ((page.parent / path).resolve() if path else page), anchor


def blocks(pages, language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```$", re.MULTILINE | re.DOTALL)
    return [text for page in pages for text in pattern.findall(page.read_text())]


def spans(pages):
    """Returns the pieces of code within sentences and tables."""
    return [" ".join(text.split()) for page in pages for text in prose(page).split("`")[1::2]]


def snippets(pages, language="(?:sh|python|toml)"):
    return [*spans(pages), *blocks(pages, language)]


def has_attribute(value, path):
    name, _, rest = path.partition(".")
    return hasattr(value, name) and (not rest or has_attribute(getattr(value, name), rest))


@pytest.fixture(scope="module")
def code():
    """The text of the source, scripts, configs and other tests."""
    files = {file for folder in CODE_FOLDERS for file in (ROOT / folder).rglob("*")}
    files -= {Path(__file__).resolve(), *ROOT.glob("tests/released/pins/**/*")}
    kinds = "", ".py", ".sh", ".sbatch", ".toml", ".yaml", ".yml", ".html", ".rocm"
    chosen = [file for file in files if file.is_file() and file.suffix in kinds]
    return "\n".join(file.read_text() for file in chosen)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_relative_links_resolve(page):
    broken = [
        f"{target}#{anchor}"
        for target, anchor in relative_links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {target for target, _ in relative_links(ROOT / "README.md")}
    manual = set((ROOT / "docs").rglob("*.md"))
    assert manual
    assert manual - linked == set()


def test_pages_and_headings_that_code_and_configs_name_exist(code):
    named = re.findall(r'(?:"([^"\n]+)" in )?(?<!TorchTitan\'s )(docs/[\w/-]+\.md)(#[\w-]+)?', code)
    assert named
    for heading, path, anchor in named:
        assert (ROOT / path).exists(), path
        assert not anchor or anchor[1:] in anchors(ROOT / path), path + anchor
        assert not heading or f"# {heading}\n" in (ROOT / path).read_text(), (path, heading)


def test_the_generated_tables_are_up_to_date():
    pages = dict(runpy.run_path(str(ROOT / "scripts" / "update_docs.py"))["updated_pages"]())
    assert pages
    for page, text in pages.items():
        assert page.read_text() == text, "run scripts/update_docs.py"


def test_every_source_path_exists():
    folders = [*CODE_FOLDERS, *(each.name for each in ROOT.glob("titan_elastic/*/"))]
    pattern = rf"(?<![\w./-])(?:(?:{'|'.join(map(re.escape, folders))})/[\w./*-]*|\w+\.py\b)"
    paths = {path for text in snippets(CURRENT_PAGES) for path in re.findall(pattern, text)}
    written_by_the_reader = {path for path in paths if path.startswith("my_")}
    kubernetes_objects = {"job/titan-elastic-controller"}
    assert "config.py" in paths
    missing = [
        path
        for path in paths - written_by_the_reader - kubernetes_objects
        if not any(any(base.glob(path)) for base in (ROOT, ROOT / "titan_elastic"))
    ]
    assert missing == []


def test_every_key_exists():
    from torchtitan.config import JobConfig

    config = dataclasses.replace(JobConfig(), fault_tolerance=FaultTolerance())
    sections = "|".join(vars(config))
    pattern = rf"(?:--(?=\w+\.)|(?<![\w./-])(?=(?:{sections})\.))(\w+(?:\.\w+)+)"
    keys = {key for text in snippets(USERS_PAGES, "sh") for key in re.findall(pattern, text)}
    keys = {key for key in keys if not key.endswith((".toml", ".json"))} - {"section.key"}
    keys -= {"checkpoint.no"}  # As in --checkpoint.no-enable.
    for text in blocks(USERS_PAGES, "toml"):
        keys |= {f"{name}.{key}" for name, table in tomllib.loads(text).items() for key in table}

    assert "fault_tolerance.group_size" in keys
    assert [key for key in keys - NAMES_OF_0_4 if not has_attribute(config, key)] == []


def test_every_command_and_its_flags_exist():
    [commands] = [a for a in cli._parser()._actions if isinstance(a, argparse._SubParsersAction)]
    flags = {name: set(each._option_string_actions) for name, each in commands.choices.items()}
    flags["run"] = {*cli._OWN_FLAGS, "--module", "--config", "--help"}
    texts = (text.replace("\\\n", " ") for text in snippets(CURRENT_PAGES, "sh"))
    uses = [use for text in texts for use in re.findall(r"titan-elastic (\w+)([^#|)\n]*)", text)]

    assert {command for command, _ in uses} == set(flags)
    for command, arguments in uses:
        # Flags with a dot are keys.
        assert set(re.findall(r"--[\w-]+(?![\w.-])", arguments)) <= flags[command], arguments


def test_every_import_exists():
    for text in blocks(USERS_PAGES, "python"):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.Import):
                assert all(importlib.util.find_spec(each.name) for each in node.names), text
            elif (
                isinstance(node, ast.ImportFrom) and node.module not in NAMES_OF_0_4 | FOREIGN_NAMES
            ):
                module = importlib.import_module(node.module)
                assert all(hasattr(module, each.name) for each in node.names), ast.unparse(node)

    pattern = r"(?<![\w./])titan_elastic\.(\w+)"
    names = {name for text in snippets(USERS_PAGES) for name in re.findall(pattern, text)}
    in_checkpoints = {"ledger"}
    assert names - in_checkpoints == {*titan_elastic.__all__, "train", "demo"}


def test_every_other_name_is_still_in_the_code(code):
    """Such as a key without its section, a lone flag, a field, a variable or a class."""
    torchtitan = Path(importlib.util.find_spec("torchtitan").origin).parent
    code += "".join(file.read_text() for file in torchtitan.rglob("*.py"))
    known = {*re.findall(r"\w+", code), *re.findall(r"--[\w-]+", code), *FOREIGN_NAMES}
    names = {text for text in spans(CURRENT_PAGES) if re.fullmatch(r"\w+|--[\w-]+", text)}
    assert "hang_timeout_seconds" in names
    # Prometheus's client adds that ending to a counter's name.
    assert [name for name in names if known.isdisjoint({name, name.removesuffix("_total")})] == []
