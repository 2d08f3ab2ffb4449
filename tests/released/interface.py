"""Prints as JSON the keys, commands and Python names of the `titan_elastic` that it imports."""

import argparse
import dataclasses
import importlib.util
import inspect
import json
import runpy
import socket
import sys
import typing
from unittest import mock

import titan_elastic


def choices_of(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for part in typing.get_args(annotation) for choice in choices_of(part)]


def keys():
    annotations = typing.get_type_hints(titan_elastic.FaultTolerance)
    described = {}
    for name, default in dataclasses.asdict(titan_elastic.FaultTolerance()).items():
        choices = choices_of(annotations[name])
        type = "choice" if choices else inspect.formatannotation(annotations[name])
        described[name] = {"type": type, "default": default, "choices": choices}
    return described


def arguments_of(parser):
    """Describes flags by their names, and positional arguments by their positions."""
    described, position = {}, 0
    for action in parser._actions:
        if not action.option_strings:
            position += 1
        for name in action.option_strings or [f"argument {position}"]:
            default = None if action.default == argparse.SUPPRESS else action.default
            described[name] = {
                "takes_value": action.nargs != 0,
                "required": action.required,
                "default": default,
            }
    return described


def commands():
    """Catches the parser that the command line builds, without knowing where that is done."""
    parsers = []

    def catch(parser, *_):
        parsers.append(parser)
        sys.exit()

    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", catch),
        mock.patch.object(socket, "gethostname", lambda: "HOSTNAME"),
        mock.patch.dict("os.environ", SLURMD_NODENAME=""),
    ):
        try:
            runpy.run_module("titan_elastic", run_name="__main__")
        except SystemExit:
            [top] = parsers
    [by_name] = [action.choices for action in top._actions if isinstance(action.choices, dict)]
    parsers = {"titan-elastic": top} | {f"titan-elastic {name}": p for name, p in by_name.items()}
    return {name: arguments_of(parser) for name, parser in parsers.items()}


def imports():
    """Gives the parameters of each public function. A module or class has none here."""
    described = {}
    for name in titan_elastic.__all__:
        value = getattr(titan_elastic, name)
        parameters = inspect.signature(value).parameters if inspect.isfunction(value) else {}
        described[f"titan_elastic.{name}"] = [
            str(parameter.replace(annotation=parameter.empty)) for parameter in parameters.values()
        ]
    modules = "titan_elastic.train", "titan_elastic.demo"
    return described | {name: [] for name in modules if importlib.util.find_spec(name)}


if __name__ == "__main__":
    print(json.dumps({"keys": keys(), "commands": commands(), "imports": imports()}, default=str))
