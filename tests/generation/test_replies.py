from itertools import groupby

import pytest

from mindtrain.generation.replies import ReplyParser

CALL = '<tool_call>\n{"name": "f", "arguments": {"城": 1}}\n</tool_call>'
CALLED = ("call", '{"城": 1}')
NO_CALLS = ['{"name": "g"}', "{", "[]", "1", '{"name": "f", "arguments": 1}', '{"name": ["f"]}']


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (" a <think> b\n", {}, [("content", " a <think> b\n")]),
        ("<thin", {}, [("content", "<thin")]),
        ("\n<think>\na\n b\n</think>\n\nc", {}, [("reasoning", "a\n b"), ("content", "c")]),
        ("<think>\n\n</think>\n\nc", {}, [("content", "c")]),
        ("<think>a </thi", {}, [("reasoning", "a </thi")]),
        (
            f"a {CALL}</think>c",
            {"is_thinking": True},
            [("reasoning", f"a {CALL}"), ("content", "c")],
        ),
        (f"a\n{CALL}\n{CALL}\n", {}, [("content", "a"), CALLED, CALLED]),
        (CALL.removesuffix("</tool_call>"), {}, [CALLED]),
        (CALL, {"tools": ()}, [("content", CALL)]),
        *((t := f"a <tool_call>{c}</tool_call> b", {}, [("content", t)]) for c in NO_CALLS),
        ('{"name": "f", "parameters": {"城": 1}}', {"has_bare_calls": True}, [CALLED]),
        (' [{"name": "f", "arguments": "{\\"城\\": 1}"}]', {"has_bare_calls": True}, [CALLED]),
        ("[1] is it", {"has_bare_calls": True}, [("content", "[1] is it")]),
    ],
)
def test_a_reply_has_the_same_parts_however_it_is_cut(text, options, expected):
    for size in (1, 3, len(text)):
        parser = ReplyParser(
            **{"is_thinking": False, "tools": ["f"], "has_bare_calls": False} | options
        )
        parts = [p for at in range(0, len(text), size) for p in parser.add(text[at : at + size])]
        joined = []
        for kind, alike in groupby(parts + parser.add("", is_last=True), lambda part: part.kind):
            texts = [part.text for part in alike]
            joined += [(kind, text) for text in (texts if kind == "call" else ["".join(texts)])]
        assert joined == expected


def test_content_is_not_held_back():
    assert ReplyParser(False, ["f"], False).add("你好 <") == [("content", "你好", "")]
