"""Keys, the queue, clients that leave, signals, adapters and --follow, on servers of their own."""

import shutil
import signal
import socket

import httpx
import openai
import pytest
import torch

import mindtrain
from benchmarks.serving_soak import soak
from tests.assistant import said, user
from tests.launching import listening, wait_until
from tests.server.support import ask, client_of, metrics
from tests.support import command, last_checkpoint, write_records

ENDLESS = {
    "model": "assistant",
    "prompt": "a",
    "max_tokens": 30_000,
    "extra_body": {"ignore_eos": True},
}


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("serve --host 0.0.0.0", "Add --api-key"),
        ("serve --host 0.0.0.0 --api-key=", "Add --api-key"),
        ("ui --host 0.0.0.0", "Add --password"),
        ("ui --allow-host example.test", "Add --password"),
        ("ui --data-dir missing", "missing is not a folder"),
        ("serve --port {taken} --checkpoint {run}", "Change --port"),
        ("serve --port 0 --checkpoint {run}/checkpoints/step-00000060 --follow", "folder of a run"),
        (
            "serve --port 0 --checkpoint {run} --context 64 --cache-tokens 32",
            "holds only 32 tokens",
        ),
        ("serve --port 0 --checkpoint {run} --adapter a={run}", "not a plain LoRA adapter"),
    ],
)
def test_a_wrong_start_names_its_cure(words, expected, trained, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, error = command(
            capsys, *words.format(run=trained, taken=taken.getsockname()[1]).split()
        )
    assert status != 0
    assert expected in error


def test_the_key_the_queue_leaving_and_draining(assistant):
    limits = ["--max-batch", 1, "--max-queue", 1, "--context", 32768, "--api-key", "secret"]
    with listening("serve", "--checkpoint", assistant, *limits) as job:
        address = job.address()
        client = client_of(address, "secret")
        with pytest.raises(openai.AuthenticationError):
            ask(client_of(address, "wrong"), "你好")
        assert [httpx.get(f"{address}/{p}").status_code for p in ("health", "metrics")] == [
            200,
            401,
        ]

        def wait_for(running, waiting):
            wanted = {"sequences_running": running, "sequences_waiting": waiting}
            wait_until(lambda: wanted.items() <= metrics(address, "secret").items(), 10)

        first, second = (client.completions.create(stream=True, **ENDLESS) for _ in range(2))
        wait_for(running=1, waiting=1)
        with pytest.raises(openai.RateLimitError) as raised:
            ask(client, "你好")
        assert raised.value.response.headers["retry-after"] == "1"
        second.close()
        wait_for(running=1, waiting=0)
        first.close()
        wait_for(running=0, waiting=0)
        with pytest.raises(openai.APITimeoutError):
            client.completions.create(timeout=0.3, **ENDLESS)
        wait_for(running=0, waiting=0)
        assert metrics(address, "secret")["requests_total 499"] == 3

        options = ENDLESS | {
            "max_tokens": 900,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        streams = [client.completions.create(**options) for _ in range(2)]
        job.process.send_signal(signal.SIGTERM)
        assert [list(stream)[-1].usage.completion_tokens for stream in streams] == [900, 900]
        assert "Traceback" not in job.finish(30)[1]


def test_replies_that_outlast_the_draining_get_an_error(assistant):
    with listening(
        "serve", "--checkpoint", assistant, "--context", 32768, "--drain-seconds", 1
    ) as job:
        stream = client_of(job.address()).completions.create(stream=True, **ENDLESS)
        job.process.send_signal(signal.SIGTERM)
        with pytest.raises(openai.APIError, match="shutting down"):
            list(stream)
        assert "Traceback" not in job.finish(30)[1]


def test_adapters_are_served_as_models(assistant, fit, tmp_path):
    chats = write_records(
        tmp_path / "chats.jsonl", [{"messages": [user("Count."), said("six")]}] * 9
    )
    run = fit(
        data=chats,
        objective="sft",
        init_from=assistant,
        lora_rank=4,
        lr=0.01,
        train_steps=30,
        max_seq_len=64,
        hidden_size=64,
        vocab_size=420,
    )
    with listening(
        "serve", "--checkpoint", assistant, "--adapter", f"short={run}", "--quantize", "int8"
    ) as job:
        client = client_of(job.address())
        replies = {
            m.id: ask(client, "Count.", model=m.id).choices[0].message.content
            for m in client.models.list()
        }
    assert replies == {"assistant": "one two three four five six", "short": "six"}


def test_it_follows_a_run(fit):
    run = fit(train_steps=9, stop_after=2)
    shutil.move(run / "checkpoints", run / "later")
    with listening("serve", "--checkpoint", run, "--follow") as job:
        wait_until(lambda: "Waiting for the first checkpoint" in job.said())
        shutil.move(run / "later", run / "checkpoints")
        client, ids = client_of(job.address()), list(range(20))

        def served():
            return client.completions.create(
                model="run", prompt=ids, max_tokens=1, logprobs=1, temperature=0
            )

        for step in (2, 5):
            mindtrain.fit({"resume": run, "stop_after": step})
            wait_until(lambda: served().system_fingerprint == last_checkpoint(run).name, 30)
            expected = (
                mindtrain.load(run)[0](torch.tensor([ids]))[0, -1].log_softmax(0).max().item()
            )
            assert served().choices[0].logprobs.token_logprobs == pytest.approx(
                [expected], abs=1e-4
            )
        (run / "checkpoints/step-00000007").mkdir()
        wait_until(lambda: "Still serving step-00000005" in job.said(), 30)
        assert served().system_fingerprint == "step-00000005"


@pytest.mark.slow
def test_a_thousand_requests_with_a_fifth_abandoned_or_malformed(assistant):
    result = soak(str(assistant))
    assert (result["right"], result["wrong"], result["refused"] + result["abandoned"]) == (
        800,
        0,
        200,
    )
    assert result["left_in_use"] == 0
