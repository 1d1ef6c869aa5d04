"""Users' own classes, which a config names by `class_path`. Only building them imports them."""

import copy
import inspect
import pkgutil
import re
import sys
from collections.abc import Callable, Generator
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_origin, get_type_hints

from jsonargparse import ArgumentError, ArgumentParser

from mindtrain.errors import ConfigError, did_you_mean
from mindtrain.redaction import REDACTED

if TYPE_CHECKING:
    from torch.optim import Optimizer

# The trainer sets these on each parameter group, which would silently override init_args.
_SET_BY_TRAINER = {"lr": "--lr", "weight_decay": "--weight-decay"}


@dataclass(frozen=True)
class Component:
    class_path: str
    init_args: dict[str, Any] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Components:
    model: Component | None = None
    objective: Component | None = None
    optimizer: Component | None = None
    data: Component | None = None
    callbacks: tuple[Component, ...] = ()


def instantiate(component: Component, base: type) -> Any:
    """Builds a subclass of `base`, calls a function that returns one, or finds an instance."""
    target = _import(component.class_path)
    if inspect.isclass(target) or inspect.isroutine(target):
        if _produces(target, base):
            return target(**_checked_arguments(target, component))
    elif isinstance(target, base):
        if component.init_args:
            raise ConfigError(f"{component.class_path} is already built. Remove its init_args.")
        return target
    raise ConfigError(
        f"{component.class_path} is no {base.__name__}. Name a subclass, an instance, or a "
        f"function that is annotated `-> {base.__name__}`."
    )


def optimizer_factory(component: Component) -> "Callable[[Any], Optimizer]":
    from torch.optim import Optimizer

    for name, flag in _SET_BY_TRAINER.items():
        if name in component.init_args:
            raise ConfigError(f"Remove {name} from the optimizer's init_args, and use {flag}.")
    target = _import(component.class_path)
    if not (inspect.isclass(target) and issubclass(target, Optimizer)):
        raise ConfigError(f"{component.class_path} is no subclass of torch.optim.Optimizer.")
    arguments = _checked_arguments(target, component, skip={1})  # That skips the parameter groups.
    return lambda groups: target(groups, **arguments)


def _import(path: str) -> Any:
    # `python -m mindtrain` has the current folder on the path, but the console script does not.
    if str(Path.cwd()) not in sys.path:
        sys.path.insert(0, str(Path.cwd()))
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigError(
            f"Cannot import {path}: {error}. Write it as module.Name, where the "
            "module is installed or in the current folder."
        ) from error


def _produces(target: Any, base: type) -> bool:
    if inspect.isgeneratorfunction(target):
        return issubclass(Generator, base)
    try:
        result = target if inspect.isclass(target) else get_type_hints(target).get("return")
    except NameError as error:
        raise ConfigError(f"Import what {target.__name__}'s annotations use: {error}.") from None
    result = get_origin(result) or result
    return inspect.isclass(result) and issubclass(result, base)


def _checked_arguments(target: Any, component: Component, skip: Any = None) -> dict[str, Any]:
    """jsonargparse converts each argument to its annotated type, and builds nested classes."""
    parser = ArgumentParser(exit_on_error=False, add_help=False)
    if inspect.isclass(target):
        names = parser.add_class_arguments(target, skip=skip, fail_untyped=False, instantiate=False)
    else:
        names = parser.add_function_arguments(target, fail_untyped=False)
    known = list(dict.fromkeys(name.partition(".")[0] for name in names))
    given, parameters = copy.deepcopy(component.init_args), inspect.signature(target).parameters
    if REDACTED in str(given):
        raise ConfigError(
            f"An address in the init_args of {component.class_path} was saved as {REDACTED}, since "
            "it could hold a credential. Give it again."
        )
    takes_any = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    others = {name: given.pop(name) for name in list(given) if takes_any and name not in known}
    for name, value in given.items():
        if name not in known:
            hint = did_you_mean(name, known) or f" It takes: {', '.join(known) or 'nothing'}."
            raise ConfigError(f"{component.class_path} has no argument {name}.{hint}")
        annotation = str(parameters[name].annotation) if name in parameters else ""
        if isinstance(value, str) and re.match(r"[\w.]*Callable\b", annotation):
            given[name] = _import(value)  # jsonargparse refuses one that lacks a return type.
    try:
        built = parser.instantiate(parser.parse_object(given))
    except ArgumentError as error:
        raise ConfigError(f"Correct the init_args of {component.class_path}: {error}") from None
    return {name: built[name] for name in given} | others
