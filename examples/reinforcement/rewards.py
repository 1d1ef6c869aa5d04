"""Rewards of your own: --reward examples/reinforcement/rewards.py:right_places

A reward takes what TRL gives one. Each argument is a list, with an entry for each sample of one
prompt, and so is each column of the data. It returns a number for each, or None for "no opinion".
"""


def right_places(completions, answer, **_):
    """The share of the answer's characters that are right. A weak model learns faster from it."""
    return [
        sum(a == b for a, b in zip(_text(completion), right, strict=False))
        / max(len(_text(completion)), len(right))
        for completion, right in zip(completions, map(str, answer), strict=True)
    ]


def brevity(completion_ids, **_):
    return [-len(ids) / 256 for ids in completion_ids]


def _text(completion):
    """A prompt that is a text gets a text. One that is a list of messages gets messages."""
    return (completion if isinstance(completion, str) else completion[-1]["content"]).strip()
