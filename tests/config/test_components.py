import json
import shutil
import sys
from collections.abc import Iterable

import pytest
import torch
import yaml

from mindtrain.config.components import Component, Components, instantiate, optimizer_factory
from mindtrain.config.resolve import load_config
from mindtrain.errors import ConfigError
from tests.config.parsing import config_from_flags
from tests.support import ROOT, command

MODULE = """
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from torch import nn

@dataclass(frozen=True)
class Spec:
    build: Callable[[int], nn.Module]
    blocks: str
    head: str | None = None

class Base: ...

@dataclass
class Shape:
    width: int = 1

class Watch(Base):
    def __init__(self, every: int, label: str = "", shape: Shape = Shape(),
                 inner: Base | None = None):
        self.every, self.label, self.shape, self.inner = every, label, shape, inner

def make_model(vocab_size):
    return nn.Embedding(vocab_size, 2)

def make_watch(every: int = 1) -> Watch:
    return Watch(every)

def texts(items: int) -> Iterator[str]:
    yield from "abc"[:items]

def repeated(**counts):
    yield from (text for text, count in counts.items() for _ in range(count))

watch = Watch(7)
"""
CONFIG = """
model:
  class_path: absent.Spec
  init_args: {Width: 8, name: "1e5", rate: 1e-4, inner: {a: 1, b: null}}
  vocab_size: 300
optimizer: {class_path: absent.Optimizer, lr: 0.5}
callbacks:
  - absent.First
  - class_path: absent.Second
    init_args: {every: 2}
"""
ARGUMENTS = {"Width": 8, "name": "1e5", "rate": 1e-4, "inner": {"a": 1, "b": None}}
COMPONENTS = Components(
    model=Component("absent.Spec", ARGUMENTS),
    optimizer=Component("absent.Optimizer"),
    callbacks=(Component("absent.First"), Component("absent.Second", {"every": 2})),
)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "own_parts.py").write_text(MODULE)
    (tmp_path / "c.yaml").write_text(CONFIG)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [path for path in sys.path if path])
    yield
    sys.modules.pop("own_parts", None)


@pytest.fixture
def parts():
    instantiate(Component("own_parts.watch"), object)
    return sys.modules["own_parts"]


def test_a_file_and_a_mapping_name_classes_without_importing_them():
    mapping = yaml.safe_load(CONFIG.replace("1e-4", "1.0e-4"))
    for config in map(load_config, ("c.yaml", mapping)):
        assert config.components == COMPONENTS
        assert (config.model.vocab_size, config.optim.lr) == (300, 0.5)
        assert load_config(config) is config


def test_flags_win_over_the_file():
    words = ["--model.init-args.inner.a", "-1", "--model.init_args.name=[x: y"]
    words += ["--data.class_path", "a.B", "--data.init_args", '{"n": 1}', "--optimizer", "muon"]
    words += ["--callbacks", "a.C", "--callbacks", '{"class_path": "a.D", "init_args": {"n": 2}}']
    assert config_from_flags(*words, "--config", "c.yaml").components == Components(
        model=Component(
            "absent.Spec", ARGUMENTS | {"name": "[x: y", "inner": {"a": "-1", "b": None}}
        ),
        data=Component("a.B", {"n": 1}),
        callbacks=(Component("a.C"), Component("a.D", {"n": 2})),
    )
    words = ["--model.class_path", "a.B", "--optimizer.class_path", "null", "--callbacks", "none"]
    assert config_from_flags("--config", "c.yaml", *words).components == Components(
        Component("a.B")
    )


def test_the_saved_config_repeats_them_and_the_manifest_lacks_them(tmp_path):
    config = load_config({"config": "c.yaml", "model.init_args.url": "https://a.test/?key=secret"})
    assert "absent" not in json.dumps(config.saved_settings())
    assert "secret" not in config.to_yaml()
    assert "class_path" not in load_config({}).to_yaml()
    (tmp_path / "saved.yaml").write_text(load_config("c.yaml").to_yaml())
    assert load_config("saved.yaml") == load_config("c.yaml")


def test_a_run_that_is_named_like_a_shipped_config_cannot_bring_its_code(tmp_path):
    (tmp_path / "quickstart").mkdir()
    (tmp_path / "quickstart/config.yaml").write_text("lr: 0.25")
    assert load_config("quickstart").optim.lr == 0.25
    (tmp_path / "quickstart/config.yaml").write_text(CONFIG)
    with pytest.raises(ConfigError, match=r"quickstart\.yaml, or quickstart/config\.yaml"):
        load_config("quickstart")


def test_a_printed_config_leaves_the_default_rate_to_a_users_objective(capsys):
    assert command(capsys, "fit", "--print-config")[1].count(" lr:") == 1
    assert (
        " lr:" not in command(capsys, "fit", "--objective.class_path", "a.B", "--print-config")[1]
    )


def test_a_resume_takes_none_from_the_run(tmp_path, capsys):
    run = shutil.copytree(ROOT / "tests/formats/v1/pretrain", tmp_path / "run")
    for path in run.rglob("config.yaml"):
        path.write_text(load_config("c.yaml").to_yaml())
    assert load_config({"resume": run}).components == Components()
    assert load_config({"resume": run, "config": "c.yaml"}).components == COMPONENTS
    assert command(capsys, "report", run, ROOT / "tests/formats/v1/dpo", "--json")[0] == 0
    shutil.rmtree(run / "checkpoints")
    assert load_config({"resume": True, "out_dir": run}).components == Components()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"model": {"init_args": {"a": 1}}}, "Add model.class_path"),
        ({"callbacks": [{"class_path": "a.B", "every": 1}]}, "arguments in init_args"),
        ({"data.class_path": "a.B", "data.init_args.build": print}, "import path"),
        ({"data": iter("ab")}, "argument of mindtrain.fit"),
        ({"optimizer": "torch.optim.SGD"}, "goes in the section's class_path"),
        ({"optimizer": {"class_path": "a.B", "momentum": 1}}, "go under init_args"),
        ({"data.init_args" + ".a" * 2000: 1}, "at most 8 deep"),
    ],
    ids=["no class", "stray key", "object", "iterator", "as a name", "stray argument", "deep"],
)
def test_a_malformed_component_is_refused(source, message):
    with pytest.raises(ConfigError, match=message):
        load_config(source)


def test_classes_functions_and_instances_are_built(parts):
    arguments = {"every": "3", "label": "a: [1]", "shape": {"width": "4"}}
    arguments["inner"] = {"class_path": "own_parts.Watch", "init_args": {"every": 5}}
    watch = instantiate(Component("own_parts.Watch", arguments), parts.Base)
    assert (watch.every, watch.label, watch.inner.every) == (3, "a: [1]", 5)
    assert watch.shape == parts.Shape(4)
    assert instantiate(Component("own_parts.make_watch", {"every": 2}), parts.Base).every == 2
    assert instantiate(Component("own_parts.watch"), parts.Base) is parts.watch
    assert list(instantiate(Component("own_parts.texts", {"items": 2}), Iterable)) == ["a", "b"]
    assert list(instantiate(Component("own_parts.repeated", {"a": 2}), Iterable)) == ["a", "a"]
    arguments = {"build": "own_parts.make_model", "blocks": "layers"}
    spec = instantiate(Component("own_parts.Spec", arguments), parts.Spec)
    assert spec == parts.Spec(parts.make_model, "layers")


@pytest.mark.parametrize(
    ("class_path", "arguments", "message"),
    [
        ("absent.Watch", {}, "No module named 'absent'.* current folder"),
        ("own_parts.Wach", {}, "Cannot import own_parts.Wach"),
        ("own_parts.Shape", {}, "is no Base"),
        ("own_parts.make_model", {}, "annotated `-> Base`"),
        ("own_parts.watch", {"every": 1}, "Remove its init_args"),
        ("own_parts.Watch", {}, "every"),
        ("own_parts.Watch", {"label": "http://127.0.0.1/?key=REDACTED"}, "Give it again"),
        ("own_parts.Watch", {"evry": 1}, r"Did you mean every\?"),
        ("own_parts.Watch", {"every": "often"}, "(?s)every.*int"),
    ],
)
def test_what_cannot_be_built_is_named(parts, class_path, arguments, message):
    with pytest.raises(ConfigError, match=message):
        instantiate(Component(class_path, arguments), parts.Base)


def test_an_optimizer_is_built_from_the_groups():
    groups = [{"params": [torch.nn.Parameter(torch.ones(1))], "lr": 0.5}]
    factory = optimizer_factory(
        Component("torch.optim.AdamW", {"betas": "[0.5, 0.6]", "eps": "1e-3"})
    )
    group = factory(groups).param_groups[0]
    assert (group["lr"], group["betas"], group["eps"]) == (0.5, (0.5, 0.6), 1e-3)
    with pytest.raises(ConfigError, match="use --weight-decay"):
        optimizer_factory(Component("torch.optim.SGD", {"weight_decay": 0}))
    with pytest.raises(ConfigError, match="no subclass"):
        optimizer_factory(Component("own_parts.Watch"))
