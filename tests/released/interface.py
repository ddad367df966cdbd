"""Describes what raylm offers to programs: `python -m tests.released.interface FILE` writes it at a release.

The description is plain JSON. test_released.py compares the stored description of each release with today's.
"""

import ast
import dataclasses
import importlib
import inspect
import io
import json
import pkgutil
import re
import shutil
import sys
import tempfile
import textwrap
import typing
from contextlib import chdir, redirect_stdout, suppress
from pathlib import Path

import pydantic
import typer

import raylm
from raylm.cli import app
from raylm.models.settings import FAMILIES, Filling, OwnSettings
from raylm.settings.space import SweepSettings
from raylm.settings.study import CompareSettings
from tests import support, task_support
from tests.without_tune import in_process_tune


def signature(function):
    """Each parameter as [name, kind, default]. The default is None for a required parameter."""
    parameters = []
    for parameter in inspect.signature(function).parameters.values():
        default = None if parameter.default is parameter.empty else re.sub(" at 0x.*", ">", repr(parameter.default))
        parameters.append([parameter.name, parameter.kind.name, default])
    return parameters


def is_ours(value):
    return getattr(value, "__module__", "").startswith("raylm")


def instance_attributes(cls):
    """The names that the class assigns to `self`."""
    tree = ast.parse(textwrap.dedent(inspect.getsource(cls)))
    assigned = (node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return {node.attr for node in assigned if getattr(node.value, "id", None) == "self"}


def describe_class(cls):
    ours = [base for base in cls.__mro__ if is_ours(base)]
    names = set()
    for base in ours:
        names |= {*vars(base), *vars(base).get("__annotations__", {}), *instance_attributes(base)}
    members = {}
    for name in sorted(name for name in names if not name.startswith("_")):
        member = getattr(cls, name, None)
        members[name] = signature(member) if inspect.isroutine(member) and is_ours(member) else "attribute"
    takes_arguments = dataclasses.is_dataclass(cls) or issubclass(cls, tuple) or is_ours(cls.__init__)
    if takes_arguments:
        members["()"] = signature(cls)
    return members


def describe(value):
    if inspect.isclass(value) and is_ours(value):
        return describe_class(value)
    return signature(value) if inspect.isfunction(inspect.unwrap(value)) else "attribute"


def public_names(samples):
    """The names of `raylm`, and the classes of the objects that their attributes hand out."""
    names = {name: describe(getattr(raylm, name)) for name in raylm.__all__}
    run, model = samples["run"], samples["model"]
    names["Run.place"] = describe(type(run.place))
    names["Run.checkpoints"] = describe(type(run.checkpoints))
    names["Run.checkpoints.all()"] = describe(type(run.checkpoints.all()[0]))
    names["Model.tokenizer"] = describe(type(model.tokenizer))
    return names


def exception_hierarchy():
    classes = {name: getattr(raylm, name) for name in raylm.__all__}
    errors = {name: cls for name, cls in classes.items() if inspect.isclass(cls) and issubclass(cls, Exception)}
    return {
        name: {"exit_status": cls.exit_status, "bases": {base.__name__: True for base in cls.__mro__}}
        for name, cls in errors.items()
    }


def names_in(module):
    """What the module defines, and the classes and constants that it imports from elsewhere in raylm."""
    names = set()
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            names.add(node.name)
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            stored = (it for it in ast.walk(node) if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store))
            names |= {it.id for it in stored}
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("raylm"):
            names |= {alias.name for alias in node.names if alias.name[0].isupper()}
    return sorted(name for name in names if not name.startswith("_") and hasattr(module, name))


def describe_building_block(value):
    """A class is pinned by its constructor, and a function by its parameters."""
    described = describe(value)
    return described.get("()", "attribute") if isinstance(described, dict) else described


def building_blocks():
    """What a user's own family may import."""
    modules = ["raylm.errors", "raylm.vocabulary"]
    for package in ("raylm.models", "raylm.ops"):
        found = pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}.")
        modules += [package, *(info.name for info in found)]
    blocks = {}
    for module in map(importlib.import_module, modules):
        blocks[module.__name__] = {name: describe_building_block(getattr(module, name)) for name in names_in(module)}
    return blocks


def commands():
    described = {}
    for name, command in typer.main.get_command(app).commands.items():
        flags = {}
        arguments = {}
        for parameter in command.params:
            facts = {"required": parameter.required, "count": parameter.nargs, "default": repr(parameter.default)}
            if parameter.param_type_name == "argument":
                arguments[str(len(arguments))] = facts
            else:
                flags |= dict.fromkeys([*parameter.opts, *parameter.secondary_opts], facts)
        described[name] = {"arguments": arguments, "flags": flags}
    return described


def literals(annotation):
    if typing.get_origin(annotation) is typing.Literal:
        return list(typing.get_args(annotation))
    return [choice for argument in typing.get_args(annotation) for choice in literals(argument)]


def describe_settings(section):
    described = {}
    for key, field in section.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, pydantic.BaseModel):
            described[key] = describe_settings(field.annotation)
        else:
            choices = dict.fromkeys(literals(field.annotation), True)
            described[key] = {"default": repr(field.default), "choices": choices}
    return described


def settings():
    data = raylm.Config.model_fields["data"].annotation
    source = typing.get_args(data.model_fields["mixture"].annotation)[1]
    sections = {"run": raylm.Config, "data.mixture.NAME": source, "own family": OwnSettings, "generation": Filling}
    sections |= {"sweep": SweepSettings, "compare": CompareSettings}
    return {name: describe_settings(section) for name, section in (sections | FAMILIES).items()}


def run_command(*words):
    with redirect_stdout(io.StringIO()) as output, suppress(SystemExit):
        app([str(word) for word in words], prog_name="raylm")
    return output.getvalue()


def recipes():
    """The settings that shape each recipe's result. If one changed, the command that began a run would not resume."""
    import yaml

    shaping = {}
    for line in run_command("recipes").splitlines():
        name = line.split()[0]
        values = raylm.Config.checked(yaml.safe_load(run_command("recipes", name))).result_shaping()
        shaping[name] = json.dumps({key: it for key, it in values.items() if it not in (None, {})}, sort_keys=True)
    return shaping


def keys(value):
    """The keys of a JSON value at every depth. The items of a list are merged."""
    if isinstance(value, list):
        return {key: inner for item in value for key, inner in keys(item).items()}
    return {key: keys(inner) for key, inner in value.items()} if isinstance(value, dict) else {}


def make_samples():
    """Trains a tiny run of each family in the current folder."""
    corpus = support.write_jsonl("corpus.jsonl", support.sentences(60))
    data = {"path": corpus, "tokenizer": "char", "seq_len": 16, "validation_fraction": 0.2, "test_fraction": 0.2}
    train = {"steps": 2, "batch_size": 2, "sample_every": 1}
    runs = {}
    for family, model in support.MODELS.items():
        values = {"model": {"family": family} | model, "data": data, "train": train, "cluster": {"workers": 0}}
        runs[family] = raylm.pretrain(raylm.Config.checked(values), f"run.dir={family}")
    return {"runs": runs, "run": runs["gpt"], "model": raylm.load(runs["gpt"])}


def output_keys(samples):
    recipe = "gpt/config.yaml"
    outputs = {
        "prepare --json": json.loads(run_command("prepare", recipe, "--json", "--show", 1)),
        "plan --json": json.loads(run_command("plan", recipe, "--json")),
        "data set manifest": raylm.prepare(recipe).manifest,
        "run folder": dict.fromkeys(file.name for file in Path("gpt").iterdir() if not file.name.startswith(".")),
        "model folder": dict.fromkeys(file.name for file in Path("gpt/best").iterdir()),
    }
    for file in ("run.json", "samples.jsonl", "best/config.json", "best/provenance.json"):
        outputs[file] = json.loads(Path("gpt", file).read_text(encoding="utf-8"))
    for family, run in samples["runs"].items():
        outputs[f"{family} report.json"] = run.report
        outputs[f"{family} metrics.jsonl"] = run.metrics
        outputs[f"{family} evaluate --json"] = json.loads(run_command("evaluate", family, "--json"))
    outputs["status --json"] = json.loads(run_command("status", "gpt", "--json"))
    outputs["cache --json"] = json.loads(run_command("cache", "--json"))
    outputs["prepare --step --json"] = json.loads(run_command("prepare", recipe, "--step", 1, "--json"))
    tasks = f"eval.tasks={json.dumps(task_support.write_tasks())}"
    outputs["evaluate eval.tasks --json"] = json.loads(run_command("evaluate", "gpt", tasks, "--json"))
    return keys(outputs | comparison_outputs(recipe))


def comparison_outputs(recipe):
    settings = ["compare.flops=1e7", "compare.seeds=2", "compare.lr_trials=1", "compare.lr_extensions=0"]
    shutil.copy(recipe, "one.yaml")
    shutil.copy("rwkv7/config.yaml", "other.yaml")
    with in_process_tune():
        raylm.compare("one.yaml", "other.yaml", *settings, "run.dir=comparison")

    outputs = {"compare --json": json.loads(Path("comparison/results.json").read_text())}
    for file in ("results.csv", "runs.csv"):
        header = Path("comparison", file).read_text(encoding="utf-8-sig").splitlines()[0]
        outputs[file] = dict.fromkeys(header.split(","))
    return outputs


def interface():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        samples = make_samples()
        return {
            "names": public_names(samples),
            "exceptions": exception_hierarchy(),
            "building blocks": building_blocks(),
            "commands": commands(),
            "settings": settings(),
            "recipes": recipes(),
            "output keys": output_keys(samples),
        }


def to_text(value, depth=0):
    """JSON with one line for each name, so that it can be read and compared."""
    if not isinstance(value, dict) or not value or depth == 3:
        return json.dumps(value)
    indent = " " * (depth + 1)
    lines = [f"{indent}{json.dumps(key)}: {to_text(inner, depth + 1)}" for key, inner in value.items()]
    return "{\n" + ",\n".join(lines) + "\n" + " " * depth + "}"


if __name__ == "__main__":
    Path(sys.argv[1]).write_text(to_text(interface()) + "\n")
