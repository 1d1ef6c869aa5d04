"""The commands that listen on a port: serve and ui."""

import os
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mindtrain.cli.command import Command, WithTemplate
from mindtrain.cli.inference import OnEngine
from mindtrain.config.parser import Settings
from mindtrain.console import format_bytes, say
from mindtrain.errors import CheckpointError, ConfigError, require_extra
from mindtrain.fields import setting
from mindtrain.generation.config import EngineConfig
from mindtrain.paths import expand_home, suggest_path
from mindtrain.server.network import address_of, bound, is_loopback, run_until_signalled

if TYPE_CHECKING:
    from mindtrain.checkpoint.reading import Checkpoint, ModelSource
    from mindtrain.generation.engine import Engine
    from mindtrain.generation.loading import Loader
    from mindtrain.server.models import ServedModel
    from mindtrain.server.worker import Weights
    from mindtrain.tokenizer.base import Tokenizer

_KEY_VARIABLE, _PASSWORD_VARIABLE = "MINDTRAIN_API_KEY", "MINDTRAIN_UI_PASSWORD"


def _secret(given: str | None, variable: str, flag: str, host: str) -> str | None:
    secret = given or os.environ.get(variable)
    if not (secret or is_loopback(host)):
        raise ConfigError(
            f"On --host {host}, other machines could use it. Add {flag} (or set {variable}), or "
            "leave out --host."
        )
    return secret or None


@dataclass(frozen=True)
class Serve(WithTemplate, OnEngine):
    summary = "Serve a model over the OpenAI API."
    host: str = setting("127.0.0.1", "the address to listen on; any other needs --api-key")
    port: int = setting(8000, "0: any that is free", at_least=0, at_most=65535)
    api_key: str | None = setting(None, f"clients must send it; default: ${_KEY_VARIABLE}")
    model_name: str | None = setting(None, "what clients call it; default: its folder's name")
    adapter: tuple[str, ...] = setting(
        (), "NAME=PATH of a LoRA run or PEFT folder on this base, served as the model NAME"
    )
    follow: bool = setting(False, "serve each new checkpoint of the run folder as it appears")
    context: int | None = setting(
        None, "most tokens of a prompt and its reply; default: the trained length", at_least=2
    )
    max_batch: int = setting(32, "sequences that are generated at a time", at_least=1)
    max_queue: int = setting(256, "sequences that may wait; more get 429", at_least=0)
    max_body_bytes: int = setting(2**20, "a larger request gets 413", at_least=1)
    cache_tokens: int | None = setting(
        None, "size of the KV cache; default: a full batch, as far as memory allows", at_least=16
    )
    drain_seconds: int = setting(120, "after SIGTERM, replies get so long to end", at_least=1)

    def run(self, settings: Settings) -> dict[str, Any]:
        key = _secret(self.api_key, _KEY_VARIABLE, "--api-key", self.host)
        for module in ("fastapi", "uvicorn", "prometheus_client"):
            require_extra(module, "serve", extra="serve")
        if self.follow and self.adapter:
            raise ConfigError(
                "An adapter fits one base, which --follow would change. Leave out either."
            )
        with ExitStack() as held:
            listener = held.enter_context(bound(self.host, self.port))
            from mindtrain.checkpoint.reading import Checkpoint
            from mindtrain.server.app import make_app
            from mindtrain.server.exchange import Service
            from mindtrain.server.following import await_first_checkpoint, following
            from mindtrain.server.metrics import Metrics
            from mindtrain.server.worker import Worker

            run = expand_home(self.checkpoint)
            first = await_first_checkpoint(run) if self.follow and self.checkpoint else None
            source, tokenizer = self.open()
            loader = replace(self.loader(), adapters=self._open_adapters())
            engine = self._start_engine(loader, source, tokenizer)
            step = source.folder.name if isinstance(source, Checkpoint) else None
            worker, models = held.enter_context(Worker(engine, step)), self._models(engine, loader)
            if first:
                held.enter_context(
                    following(run, first, worker, partial(self._read, engine, loader))
                )
            service = Service(
                worker,
                models,
                Metrics(worker),
                self.max_body_bytes,
                self.max_batch + self.max_queue,
            )
            names, url = [model.name for model in service.listed], f"{address_of(listener)}/v1"
            app = make_app(service, key)
            listener.listen()
            say(
                f"Serving the model{'s' if names[1:] else ''} {', '.join(names)} at {url}\n"
                "Ctrl-C ends it, after the replies under way."
            )
            run_until_signalled(app, listener, self.drain_seconds, service.give_up)
        return {"url": url, "models": names}

    def _open_adapters(self) -> "dict[str, ModelSource]":
        from mindtrain.console import quietly
        from mindtrain.interop.sources import open_source

        adapters: dict[str, ModelSource] = {}
        for given in self.adapter:
            name, _, path = given.partition("=") if "=" in given else (Path(given).name, "", given)
            if not (name and path) or name in (*adapters, *self._names()):
                raise ConfigError(f"--adapter {given}: give each a name of its own, as NAME=PATH.")
            with quietly():  # It would say that the adapter is merged.
                adapters[name] = open_source(path)
        return adapters

    def _names(self) -> list[str]:
        """The first is listed. Clients often send the path as they gave it here."""
        path = expand_home(self.checkpoint)
        return [
            self.model_name or (path.resolve().name if path.exists() else self.checkpoint),
            self.checkpoint,
        ]

    def _start_engine(
        self, loader: "Loader", source: "ModelSource", tokenizer: "Tokenizer"
    ) -> "Engine":
        from mindtrain.generation.engine import Engine

        if (self.context or 0) > (positions := source.model_config.max_positions):
            raise ConfigError(f"This model takes {positions:,} tokens. Lower --context.")
        config = EngineConfig(
            self.max_batch, self.context, self.cache_tokens, cuda_graphs=self.cuda_graphs
        )
        engine = Engine(loader.load(source), tokenizer, config)
        if engine.context < (self.context or 0):
            raise ConfigError(
                f"The KV cache holds only {engine.context:,} tokens. Lower --context, raise "
                "--cache-tokens, or free memory with --quantize."
            )
        size = engine.reserve_memory()
        say(
            f"On {engine.device}: a context of {engine.context:,} tokens, "
            f"{self.max_batch} sequences at a time, and a KV cache of "
            f"{size // engine.token_bytes:,} tokens ({format_bytes(size)})."
        )
        if not tokenizer.chat_template:
            say("This model was not trained to chat, and may ramble there. Use /v1/completions.")
        return engine

    def _models(self, engine: "Engine", loader: "Loader") -> "dict[str, ServedModel]":
        from mindtrain.server.models import ServedModel

        names = self._names()
        models = dict.fromkeys(names, ServedModel(names[0], engine.tokenizer, engine.context, None))
        for name, adapter in loader.adapters.items():
            if not (tokenizer := adapter.tokenizer()).has_tokens_of(engine.tokenizer):
                raise CheckpointError(
                    f"{adapter.name} has other tokens than its base. Serve it as --checkpoint."
                )
            models[name] = ServedModel(name, tokenizer, engine.context, name)
        return models

    def _read(self, engine: "Engine", loader: "Loader", checkpoint: "Checkpoint") -> "Weights":
        if checkpoint.manifest.tokenizer_sha256 != engine.tokenizer.sha256:
            raise CheckpointError("it has another tokenizer. Start the server again.")
        return loader.weights_for(engine.model, checkpoint)


@dataclass(frozen=True)
class Ui(Command):
    summary = "Start, watch and talk to runs on a web page."
    host: str = setting("127.0.0.1", "the address to listen on; any other needs --password")
    port: int = setting(8080, "0: any that is free", at_least=0, at_most=65535)
    password: str | None = setting(None, f"visitors must give it; default: ${_PASSWORD_VARIABLE}")
    allow_host: tuple[str, ...] = setting(
        (), "a name by which the page is reached, beside localhost; it needs --password"
    )
    runs: str = setting("runs", "the folder of the runs", path=True)
    data_dir: tuple[str, ...] = setting(
        (), "a folder to choose data and models from; default: the current one", path=True
    )

    def run(self, settings: Settings) -> dict[str, Any]:
        password = _secret(self.password, _PASSWORD_VARIABLE, "--password", self.host)
        if self.allow_host and not password:
            raise ConfigError("With --allow-host, other machines could use it. Add --password.")
        require_extra("nicegui", "ui", extra="ui")
        runs, folders = expand_home(self.runs), list(map(expand_home, self.data_dir or ["."]))
        for folder in (*folders, *([runs] if runs.exists() else [])):
            if not folder.is_dir():
                raise ConfigError(f"{folder} is not a folder.{suggest_path(folder)}")
        with bound(self.host, self.port) as listener:
            from mindtrain.ui.app import make_app
            from mindtrain.ui.folders import Folders

            hosts = [self.host, *self.allow_host]
            app, url = make_app(Folders(runs, folders), password, hosts), address_of(listener)
            listener.listen()
            say(f"The page is at {url}\nCtrl-C closes it. Runs go on without it.")
            run_until_signalled(app, listener, drain_seconds=0)
        return {"url": url}
