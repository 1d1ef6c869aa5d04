import gc
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch

import mindtrain
from tests.assistant import train_assistant
from tests.sorting import ROLLOUTS, weak_start, write_task
from tests.support import SMALL, write_corpus

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
SHARED = Path(__file__).resolve().parents[2] / "shared"
# Runs that the tests signal would inherit what `nohup` and `&` ignore, but not a handler.
for number in (signal.SIGHUP, signal.SIGINT):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["MINDTRAIN_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """Each fit collects garbage, which would go through all that a worker has ever imported."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def seeded():
    """A test's random inputs must not depend on which tests its worker ran before it."""
    torch.manual_seed(0)


@pytest.fixture
def two_threads():
    """launch/test.sh gives a test one thread, and users have several."""
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="session")
def shared():
    if not SHARED.is_dir():
        pytest.skip("needs the real corpora in a folder named shared beside the checkout")
    return SHARED


@pytest.fixture(scope="session")
def hub():
    def download(name, *files):
        from huggingface_hub import errors, snapshot_download

        try:
            return snapshot_download(name, allow_patterns=files, ignore_patterns="*/*")
        except (errors.LocalEntryNotFoundError, errors.HfHubHTTPError) as error:
            # The first wraps the hub's answer, if there was one. For a model that it does not
            # offer, the hub answers a client without a token with 401.
            answer = getattr(error, "response", None)
            answer = getattr(error.__cause__, "response", None) if answer is None else answer
            is_absent = isinstance(error, errors.RepositoryNotFoundError)
            if not (answer is None or answer.status_code in (403, 404) or is_absent):
                raise
            pytest.skip(f"needs {name} from the Hugging Face hub: {type(error).__name__}")

    return download


@pytest.fixture(scope="session")
def has_llama_cpp():
    found = all(map(shutil.which, ("llama-completion", "llama-server", "llama-tokenize")))
    if not found and os.environ.get("REQUIRE_LLAMA_CPP"):
        pytest.fail("REQUIRE_LLAMA_CPP is set, and llama.cpp's programs are not on PATH.")
    return found


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl")


@pytest.fixture
def fit(corpus, tmp_path):
    """Trains a very small model into a folder of this name, and returns the folder."""

    def run(name="run", **settings):
        base = {k: v for k, v in SMALL.items() if k != "train_steps" or "epochs" not in settings}
        mindtrain.fit(base | {"data": corpus, "out_dir": tmp_path / name} | settings)
        return tmp_path / name

    return run


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A finished run, to be read and not changed."""
    folder = tmp_path_factory.mktemp("trained") / "run"
    mindtrain.fit(SMALL | {"data": corpus, "out_dir": folder, "train_steps": 60, "lr": 1e-2})
    return folder


@pytest.fixture(scope="session")
def assistant(tmp_path_factory):
    """A finished run that knows the answers in `tests/assistant.py` by heart."""
    return train_assistant(tmp_path_factory.mktemp("assistant"))


@pytest.fixture(scope="session")
def sorter(tmp_path_factory):
    """The settings of a short GRPO run from a weak model, and preference pairs of the same task."""
    prompts, pairs = write_task(folder := tmp_path_factory.mktemp("sorter"), 200)
    start = weak_start(prompts, folder / "start", hidden_size=32)
    return ROLLOUTS | {"data": prompts, "init_from": start}, pairs


@pytest.fixture
def reinforce(sorter, tmp_path):
    def run(name="run", callbacks=(), **settings):
        mindtrain.fit(sorter[0] | {"out_dir": tmp_path / name} | settings, callbacks=callbacks)
        return tmp_path / name

    return run
