import json
import math

import pytest
import torch

import mindtrain
from mindtrain.backends.world import World
from mindtrain.data.config import DataConfig
from mindtrain.evaluation.exams import read_exam
from mindtrain.evaluation.grading import describe, grade, wilson_interval
from mindtrain.evaluation.multiple_choice import log_likelihoods
from mindtrain.evaluation.questions import Question
from tests.support import command, records

TABLE = 'id,question,A,B,C,D,answer\n0,一加一____,1,2,3,4,B\n1,"二,加二",1,2,3,4,D\n'


def exam(task, path, **options):
    return read_exam(task, DataConfig(paths=(str(path),)), **options)


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


@pytest.mark.parametrize("empty", ["", " ", None, math.nan])
def test_an_empty_question_is_skipped_and_named(tmp_path, capsys, empty):
    lines = [json.dumps({"goal": goal, "sol1": "a", "sol2": "b"}) for goal in (empty, "Why?")]
    write(tmp_path / "valid-labels.lst", "0\n1\n")
    file = write(tmp_path / "valid.jsonl", "\n".join(lines))
    assert exam("piqa", file) == [Question("Question: Why?\nAnswer:", ("a", "b"), 1)]
    assert f"Skipped 1 empty question(s): {file} line 1." in capsys.readouterr().err
    table = write(tmp_path / "logic_val.csv", TABLE.replace("一加一____", ""))
    assert [question.answer for question in exam("ceval", table)] == [3]


def test_a_folder_gives_its_scored_split_with_examples_from_dev(tmp_path):
    write(tmp_path / "val/logic_val.csv", TABLE)
    write(tmp_path / "dev/logic_dev.csv", TABLE.replace("一加一", "例"))
    write(tmp_path / "test/logic_test.csv", "id,question,A,B,C,D\n0,?,1,2,3,4\n")
    first, second = exam("ceval", tmp_path, shots=1)
    options = "\nA. 1\nB. 2\nC. 3\nD. 4\n答案："
    introduction = "以下是中国关于逻辑学的单项选择题，请选出其中的正确答案。\n\n"
    assert first.prompt == f"{introduction}例____{options} B\n\n一加一____{options}"
    assert (second.answer, second.subject) == (3, "logic")
    with pytest.raises(mindtrain.MindtrainError, match=r"logic_test\.csv, line 2: .* no answer"):
        exam("ceval", tmp_path / "test")
    with pytest.raises(mindtrain.MindtrainError, match="only 2 examples"):
        exam("ceval", tmp_path, shots=3)
    with pytest.raises(mindtrain.MindtrainError, match="line 2: this is not a question of arc"):
        exam("arc", tmp_path / "val")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (TABLE.replace("\n", "\r\n"), "utf-8-sig"),
        (TABLE.replace(",", ";").replace("二;", "二,"), "utf-16"),
        ("My exam\n\n" + TABLE.replace("question", " Question").replace("B\n", "b \n\n"), "utf-8"),
    ],
)
def test_a_table_as_people_save_it(tmp_path, text, encoding):
    clean = exam("cmmlu", write(tmp_path / "a/arts.csv", TABLE))
    assert exam("cmmlu", write(tmp_path / "b/arts.CSV", text, encoding)) == clean


@pytest.mark.parametrize(
    "record",
    [
        {"query": "Question: Why?", "choices": ["x", "y"], "gold": 1},
        {
            "question": "Why?",
            "choices": {"text": ["x", "y"], "label": ["1", "2"]},
            "answerKey": "2",
        },
        {
            "question": {
                "stem": "Why?",
                "choices": [{"text": "x", "label": "A"}, {"text": "y", "label": "B"}],
            },
            "answerKey": "B",
        },
    ],
)
def test_each_layout_of_arc(tmp_path, record):
    questions = exam("arc", write(tmp_path / "arc.jsonl", json.dumps(record)))
    assert questions == [Question("Question: Why?\nAnswer:", ("x", "y"), 1)]


@pytest.mark.parametrize(
    ("task", "path", "count", "start"),
    [
        ("ceval", "ceval/val/computer_network_val.csv", 19, "以下是中国关于计算机网络的"),
        ("cmmlu", "cmmlu", 775, "以下是关于农学的"),
        (
            "mmlu",
            "mmlu",
            252,
            "The following are multiple choice questions (with answers) about astr",
        ),
        ("arc", "arc_easy.jsonl", 2376, "Question: Which statement"),
        ("hellaswag", "hellaswag", None, "Roof shingle removal: A man is sitting on a roof. He"),
        ("piqa", "piqa", 1838, "Question: How do I ready"),
    ],
)
def test_the_published_exams(shared, task, path, count, start):
    questions = exam(task, shared / "data/eval" / path)
    assert questions[0].prompt.startswith(start)
    assert count in (None, len(questions))
    assert {question.answer for question in questions} == set(range(len(questions[0].choices)))


@pytest.mark.parametrize("batch_tokens", [1, 60, 10_000])
@torch.no_grad()
def test_scores_are_those_of_one_plain_pass_each(trained, batch_tokens):
    model, tokenizer = mindtrain.load(trained)
    questions = [
        Question("the cat sees", ("a dog.", "老师", "the old sailor"), 0),
        Question("my friend paints 小猫. a dog follows", ("a", "the"), 1),
    ]
    world = World(torch.device("cpu"))
    scores = log_likelihoods(model, tokenizer, questions, world, 99, batch_tokens)
    for question, found in zip(questions, scores, strict=True):
        for choice, score in zip(question.choices, found, strict=True):
            ids = torch.tensor(tokenizer.encode(f"{question.prompt} {choice}"))
            each = model(ids[None, :-1])[0].log_softmax(-1).gather(1, ids[1:, None])
            expected = each[len(tokenizer.encode(question.prompt)) - 1 :].sum().item()
            assert score == pytest.approx(expected, abs=1e-4)


def test_a_score_at_chance_is_called_that():
    def result(right, count):
        scores = [[0.0 if index < right else -9.0, -1.0, -2.0, -3.0] for index in range(count)]
        return {"task": "ceval"} | grade([Question("", tuple("ABCD"), 0)] * count, scores)

    assert "cannot be told from guessing" in describe(result(355, 1346))  # MiniMind's 26.4%
    assert "guessing" not in describe(result(400, 1346))
    assert wilson_interval(0.5, 100) == pytest.approx((0.4038, 0.5962), abs=1e-4)
    longer = grade([Question("", ("a", "long one"), 1)], [[-2.0, -4.0]])
    assert (longer["acc"], longer["acc_norm"], longer["chance"]) == (0, 1, 0.5)


def test_an_exam_during_a_fit_is_the_one_that_eval_gives(fit, tmp_path, capsys):
    file = write(tmp_path / "arts.csv", TABLE)
    run = fit(tasks=f"cmmlu={file}", eval_every=2)
    words = ["eval", "--checkpoint", run, "--task", "cmmlu", "--data", file, "--json"]
    result = json.loads(command(capsys, *words)[1])
    assert [r["step"] for r in records(run, "cmmlu_acc")] == [2, 4]
    assert (result["n"], result["acc"]) == (2, records(run, "cmmlu_acc")[-1]["cmmlu_acc"])
    assert math.isfinite(result["subjects"]["arts"]["answer_log_likelihood"])


@pytest.mark.slow
def test_smollm2_gets_lm_evals_marks(shared, hub, capsys):
    model = hub("HuggingFaceTB/SmolLM2-135M", "*.json", "model.safetensors")
    file = shared / "data/eval/ceval/val/computer_network_val.csv"
    words = ["eval", "--checkpoint", model, "--task", "ceval", "--data", file, "--json"]
    result = json.loads(command(capsys, *words)[1])
    assert result["acc"] == 4 / 19
    assert result["answer_log_likelihood"] == pytest.approx(-3.960, abs=1e-3)


def test_no_question_is_counted_twice_or_given_anothers_answer(tmp_path):
    for folder in ("all", "virology"):
        write(tmp_path / "mmlu" / folder / "test.csv", "Which?,Plan,Question,Goal,Rule,B\n")
    assert [question.subject for question in exam("mmlu", tmp_path / "mmlu")] == ["virology"]
    file = write(tmp_path / "valid.jsonl", json.dumps({"goal": "a", "sol1": "b", "sol2": "c"}))
    write(tmp_path / "valid-labels.lst", "0\n1\n")
    with pytest.raises(mindtrain.MindtrainError, match="1 questions, and its labels file 2"):
        exam("piqa", file)
