"""The real commands on a null card. Every figure here is simulated."""

import re

import pytest

from tests.null_card.cases import OLDEST_PYTHON, Case
from tests.support import ROOT

pytestmark = [pytest.mark.cuda_build, pytest.mark.timeout(2400)]

BOTH = ("3090", "H100")
TEXT, CHATS, PAIRS = (f"--data {{{d}}} --tokenizer {{v6400}}" for d in ("text", "chats", "pairs"))
# A null card's host memory is real, and a whole 8B model would need 30 GiB of it.
CUT_DOWN = "--num-layers 3 --hidden-size 1536 --model.num_heads 24 --global-batch 2"
TUNED = "--data {text} --tokenizer {v32000} --global-batch 128"
# What each shipped config leaves to the user, and its number of ranks.
CONFIGS = {
    **dict.fromkeys(
        ("quickstart", "shakespeare", "shakespeare-fast", "shakespeare-tuned"),
        ("--data {text} --tokenizer {v2048}", 1),
    ),
    **dict.fromkeys(("rtx3090", "minimind", "rtx3090-104m", "rtx3090-moe"), (TEXT, 1)),
    **dict.fromkeys(("rtx3090-sft", "rtx3090-lora"), ("--data {chats} --init-from {trained}", 1)),
    **dict.fromkeys(("rtx3090-dpo", "rtx3090-reward"), ("--data {pairs} --init-from {trained}", 1)),
    "rtx3090-distill": ("--data {text} --teacher {trained}", 1),
    **dict.fromkeys(("rtx3090-3b", "rtx3090-8b"), (f"{TEXT} {CUT_DOWN}", 1)),
    "rtx3090-qlora": (f"{CHATS} {CUT_DOWN}", 1),
    **dict.fromkeys(("2xh100", "pile"), ("--data {text} --tokenizer {v50304}", 2)),
    **dict.fromkeys(("recipe-3090-en", "recipe-3090-zh"), (f"{TUNED} --depth 12", 1)),
    **dict.fromkeys(("recipe-2xh100-en", "recipe-2xh100-zh"), (f"{TUNED} --depth 18", 2)),
    **dict.fromkeys(("fsdp", "zero"), ("--data {text} --tokenizer {v32000}", 2)),
}
SMALL = "fit --amp --num-layers 2 --batch-size 8 --grad-accum 2 --max-seq-len 512"


def shipped(card, name, compiled=True):
    flags, ranks = CONFIGS[name]
    return Case(card, f"fit --config {name}.yaml {flags} --compile {int(compiled)}", ranks)


def small(card, flags, ranks=1, **options):
    data = "" if "--data" in flags else TEXT
    return Case(card, f"{SMALL} {data} {flags}", ranks, **options)


SHIPPED = [
    shipped(card, name, compiled)
    for card in BOTH
    for name in CONFIGS
    for compiled in (True, False)
    # The configs for `tiny` do not compile as they are shipped, so one card will do for that.
    if not (compiled and card == "H100" and "v2048" in CONFIGS[name][0])
    and not ((compiled or card == "H100") and CUT_DOWN in CONFIGS[name][0])
]
MODES = ("selective", "ffn", "attention", "block", "segments")
WINDOWED = "--max-seq-len 1024 --model.sliding_window 128 --model.global_layers 1"
SWITCHES = [
    small(card, flags)
    for card in BOTH
    for flags in (
        "--precision fp32",
        "--precision fp32 --hidden-size 400",
        "--hidden-size 400",
        "--precision fp16 --dropout 0.1",
        "--optimizer adamw8bit",
        "--optimizer muon",
        "--model minimind3",
        "--model minimind3-moe --precision fp32 --backend.tf32",
        "--model minimind2-moe --precision fp16",
        "--model minimind2-moe --deterministic",
        f"{PAIRS} --objective dpo --deterministic",
        f"{CHATS} --objective sft --precision fp32",
        f"{CHATS} --objective sft --model minimind2-moe --grad-checkpointing selective",
        *(f"--grad-checkpointing {mode}" for mode in MODES),
    )
] + [
    small("3090", f"{PAIRS} --objective orpo"),
    small("3090", f"{PAIRS} --objective simpo --lora-rank 8"),
    small("H100", "--precision fp8"),
    small("H100", "--precision fp8 --compile"),
    small("4090", "--precision fp8 --lora-rank 8"),
    small("3090", f"{CHATS} --objective sft --lora-rank 8 --model.lora_token_ids 1 2"),
    small("3090", WINDOWED),
    small("H100", f"{WINDOWED} --model.head_size 256"),
]
LEAN = [
    small(card, f"--num-layers 4 {flags}", to_the_end=True)
    for card, flags in [
        ("3090", "--param-dtype bf16"),
        ("3090", "--param-dtype bf16 --optimizer muon --step-in-backward --dropout 0.1"),
        ("3090", "--offload all --offload-activations"),
        ("H100", "--offload all --offload-activations --step-in-backward --optimizer adamw8bit"),
        ("3090", "--model minimind2-moe --lora-rank 8 --quantize-base int8"),
        ("3090", "--objective distill --teacher {trained} --quantize-base nf4"),
    ]
]
LEAN_ON_TWO_RANKS = [
    small("H100", "--backend fsdp --param-dtype bf16 --offload-activations", 2),
    small("H100", "--backend fsdp --lora-rank 8 --quantize-base nf4", 2),
    small("H100", "--backend ddp --param-dtype bf16 --step-in-backward", 2),
]
BACKENDS = {
    "ddp": "--backend ddp",
    "fsdp": "--backend fsdp",
    "fairscale": "--backend fairscale",
    "fsdp-offload": "--offload all",
    "zero1": "--zero-stage=1",
    "zero2-recomputed": "--zero-stage=2 --grad-checkpointing block",
    "zero3": "--zero-stage=3",
    "zero2-offload": "--zero-stage=2 --offload optimizer",
}
ON_TWO_RANKS = [
    small(card, f"{flags} --model minimind2-moe", 2, to_the_end=True)
    for card in BOTH
    for flags in BACKENDS.values()
]
# Its peak comes before any gradient, while another stream's pool keeps their memory.
UNACCUMULATED = small("H100", "--backend fsdp --model minimind2 --num-layers 8 --grad-accum 1", 2)
ON_A_MESH = [
    small("H100", flags, 2, to_the_end=True)
    for flags in (
        f"{CHATS} --objective sft --context-parallel 2",
        "--tensor-parallel 2 --grad-checkpointing selective",
        "--model minimind2-moe --expert-parallel 2",
    )
]
SHARDED_OPTIMIZERS = [
    small("H100", f"{BACKENDS[backend]} --optimizer {optimizer}", 2)
    for backend, optimizer in [
        ("ddp", "muon"),
        ("fsdp", "muon"),
        ("fsdp", "adamw8bit"),
        ("zero3", "adamw8bit"),
        ("zero2-offload", "muon"),
    ]
]
LORA_1B = "--config rtx3090-lora.yaml --model llama-1b --data {chats} --tokenizer {v32000}"
BUDGETS = [
    Case("3090", f"fit {LORA_1B} --batch-size 12"),
    Case("3090", f"fit {LORA_1B} --memory-budget 6GiB"),
    Case("3090", f"fit --config rtx3090-104m.yaml {TEXT} --memory-budget 3GiB"),
    *(
        small(
            card, f"{flags} --num-layers 6 --batch-size 64 --memory-budget {size}", to_the_end=True
        )
        for card, size, flags in [
            ("3090", "3GiB", "--grad-checkpointing block"),
            ("3090", "2GiB", "--grad-checkpointing ffn --optimizer adamw8bit"),
            ("3090", "4GiB", "--model minimind2-moe --optimizer muon"),
            (
                "3090",
                "2GiB",
                "--objective sft --data {short_chats} --tokenizer {v6400} --use-checkpoint",
            ),
            ("H100", "3GiB", f"--objective dpo {PAIRS} --deterministic"),
            ("H100", "2GiB", "--objective distill --teacher {trained}"),
        ]
    ),
]
# The plan is furthest off in the first two, one low and one high.
COMPILED_AND_RECOMPUTED = [
    Case(card, f"fit --config {name}.yaml {TEXT} --compile --grad-checkpointing block")
    for card, name in [("H100", "rtx3090"), ("3090", "rtx3090-moe")]
] + [shipped("3090", name) for name in CONFIGS if CUT_DOWN in CONFIGS[name][0]]
ON_THE_OLDEST_TORCH = [
    small(card, flags, ranks, to_the_end=True, oldest_torch=True)
    for card, ranks, flags in [
        ("3090", 1, "--model minimind2-moe --optimizer muon --backend.tf32"),
        ("3090", 1, f"{CHATS} --objective sft --lora-rank 8 --compile --deterministic"),
        ("H100", 2, "--backend ddp --grad-checkpointing selective"),
        ("H100", 2, f"--backend fsdp --model minimind2-moe {PAIRS} --objective dpo"),
    ]
    if OLDEST_PYTHON.exists()
]
LLAMA = (
    f"fit --model.class_path tests.null_card.own_model.LLAMA {TEXT} --amp --batch-size 16 "
    "--grad-accum 2 --max-seq-len 512 --grad-checkpointing block"
)
OWN_MODEL = [
    Case("3090", LLAMA),
    *(Case("3090", f"{LLAMA} {BACKENDS[name]}", 2) for name in ("fsdp", "zero3")),
]
ALL = [*SHIPPED, *SWITCHES, *ON_TWO_RANKS, *BUDGETS, *COMPILED_AND_RECOMPUTED]
ALL += [*ON_THE_OLDEST_TORCH, *OWN_MODEL, *ON_A_MESH, *SHARDED_OPTIMIZERS, UNACCUMULATED]
ALL += [*LEAN, *LEAN_ON_TWO_RANKS]
TIMED = [
    Case(card, f"fit --train-for 4s --train-steps none {TEXT}", ranks, to_the_end=True)
    for card, ranks in (("3090", 1), ("H100", 2))
]
TIMED_IN_MICRO_BATCHES = Case("3090", f"{TIMED[0].line} --depth 4 --batch-size 2", to_the_end=True)


def each(cases):
    """CI leaves to benchmarks/soak.sh those that differ from another case only in card or size."""
    twins = ("minimind", "pile", "shakespeare", "shakespeare-fast", "rtx3090-104m")
    twins += ("shakespeare-tuned", "recipe-3090-zh", "recipe-2xh100-zh", "recipe-2xh100-en")
    soaked = [case for case in (*SHIPPED, *ON_TWO_RANKS) if (case.card, case.ranks) == ("3090", 2)]
    soaked += [shipped(card, name) for card in BOTH for name in twins]
    soaked += [shipped("H100", name, compiled=False) for name in twins]
    soaked += [shipped("H100", name) for name in ("rtx3090-lora", "rtx3090-distill")]
    soaked += [shipped("H100", "recipe-3090-en", compiled) for compiled in (True, False)]
    soaked += [shipped("3090", name, compiled=False) for name in twins if "recipe" in name]
    soaked += [shipped("H100", "rtx3090-reward", compiled) for compiled in (True, False)]
    soaked += [small("H100", f"--grad-checkpointing {mode}") for mode in MODES]
    marked = [pytest.param(c, marks=[pytest.mark.soak] if c in soaked else []) for c in cases]
    return pytest.mark.parametrize("case", marked, ids=str)


def launches(events, pattern=""):
    return sum(n for name, n in events.get("launch", {}).items() if re.search(pattern, name))


def waits(case):
    """DeepSpeed's engine reads the gradient's norm, and a step that offloads ends with a wait.

    Expert ranks read how many tokens they are to exchange.
    """
    return any(word in case.line for word in ("zero", "offload", "-8b", "qlora", "expert-parallel"))


def test_no_shipped_config_is_left_out():
    assert {path.stem for path in (ROOT / "configs").glob("*.yaml")} == {*CONFIGS, *ROLLOUTS}


SAMPLED = "--data {prompts} --reward {reward} --max-new-tokens 48 --train.eval_rows 2"
ROLLOUTS = {
    "rtx3090-grpo": f"{SAMPLED} --init-from {{trained}} --global-batch 4",
    "rtx3090-ppo": f"{SAMPLED} --init-from {{trained}} --reward {{judge}} --global-batch 8",
}
GRPO = f"--objective grpo {SAMPLED} --tokenizer {{v6400}} --batch-size 2 --num-layers 4"
WITH_ROLLOUTS = [
    *(Case("3090", f"fit --config {name}.yaml {flags}") for name, flags in ROLLOUTS.items()),
    small("3090", f"{GRPO} --kl-coef 0.1 --lora-rank 8 --quantize-base nf4"),
    small("3090", f"{GRPO} --model minimind2-moe --policy-loss gspo --rollout-epochs 2"),
    small("3090", f"{GRPO} --compile --objective.entropy_coef 0.01"),
    # Here the sampling takes more memory than the training.
    small("3090", f"{GRPO} --batch-size 1 --grad-accum 32 --grad-checkpointing block"),
    small("3090", f"{GRPO} --num-layers 8 --grad-accum 16 --memory-budget 1.5GiB"),
    small("T4", f"{GRPO} --kl-coef 0.1"),
    *(small("H100", f"{GRPO} --kl-coef 0.1 {BACKENDS[name]}", 2) for name in ("fsdp", "zero3")),
]


@each(WITH_ROLLOUTS)
def test_reinforcement_learning_stays_within_its_plan_and_decodes_by_graphs(seen):
    assert "refused" not in seen, seen["refused"]
    assert not re.search("failed|Not using|Not compiling|Out of memory", seen["said"]), seen["said"]
    assert launches(seen["step"], "(?i)graph") >= 47 or seen["settings"]["precision"] == "fp16"
    assert seen["reserved"] <= seen["allowed"]
    assert 0.97 <= seen["planned"] / seen["allocated"] <= 1.15


@each([small("3090", "--objective kto --data {labelled} --tokenizer {v6400}")])
def test_kto_runs_as_planned(seen):
    assert seen["planned"] == pytest.approx(seen["allocated"], rel=0.03)
    assert seen["reserved"] <= seen["allowed"]


@each([Case("3090", "eval --checkpoint {trained} --task gsm8k --data {gsm8k} --samples 2")])
def test_gsm8k_is_answered_on_the_engine(seen):
    assert "refused" not in seen
    assert launches(seen["rest"], "fmha") >= 8


@each(ALL)
def test_it_runs_as_planned_with_the_fast_kernels(seen):
    assert "refused" not in seen, seen["refused"]
    assert not re.search("failed|Not compiling|Out of memory", seen["said"]), seen["said"]
    assert seen["graph_breaks"] == []
    assert seen["graphs"] <= 6  # the blocks, the loss head's two sizes, and no more
    assert seen["reserved"] <= seen["allowed"]
    usual = {"matmul": "highest", "memory_fraction": 1, "deterministic": False}
    assert seen["left"] == usual | {"backward_threads": True}


ENDING = re.compile(r"Done\.|Finished, but")  # Nothing is learned on a null card.


@each(TIMED)
def test_a_timed_run_tries_its_steps_on_the_card(seen):
    assert "(measured)" in seen["said"] and ENDING.search(seen["said"]), seen["said"]


@each([TIMED_IN_MICRO_BATCHES])
def test_a_timed_run_does_not_fill_the_card_by_accumulating(seen):
    assert ENDING.search(seen["said"]) and "larger than usual" not in seen["said"], seen["said"]


@each([case for case in ALL if not waits(case) and case not in OWN_MODEL])
def test_a_steady_step_never_waits_for_the_device(seen):
    step = seen["step"]
    assert (step.get("sync"), step.get("download"), step.get("plan")) == (None, None, None)
    assert step["upload"].keys() == {"pinned"}


@each([*SHIPPED, *LEAN, *(case for case in SWITCHES if "--compile" not in case.line)])
def test_the_plan_is_within_3_percent_of_the_allocator(seen):
    assert seen["planned"] == pytest.approx(seen["allocated"], rel=0.03)


@each([case for case in ON_TWO_RANKS if not re.search("ddp|fairscale", case.line)])
def test_a_sharded_plan_is_within_3_percent_from_the_start_on(seen):
    peak = max(seen["allocated"], seen["first_allocated"])
    assert seen["planned"] == pytest.approx(peak, rel=0.03)


@each([case for case in ON_TWO_RANKS if "offload optimizer" in case.line])
def test_zero_offloads_to_pinned_memory_that_is_not_rounded_up(seen):
    assert seen["step"]["download"]["pinned"] > 0
    assert seen["pinned_by_torch"] < 0.05 * seen["planned_host"]


@each([case for case in (*LEAN, *SHIPPED) if waits(case) and case.ranks == 1])
def test_our_own_offload_is_pinned_and_waits_at_most_once_a_step(seen):
    step = seen["step"]
    assert step["download"].keys() == step["upload"].keys() == {"pinned"}
    assert sum(step.get("sync", {}).values()) == (seen["settings"]["offload"] != "none")
    assert seen["pinned_by_torch"] < 0.05 * seen["planned_host"]


@each(COMPILED_AND_RECOMPUTED)
def test_the_plan_of_compiled_recomputation_is_within_5_percent(seen):
    assert seen["planned"] == pytest.approx(seen["allocated"], rel=0.05)


@each(OWN_MODEL)
def test_the_plan_of_a_users_model_is_within_5_percent(seen):
    assert "LlamaForCausalLM" in seen["said"]
    forward, backward = (launches(seen["step"], f"fmha_cutlass{way}_bf16") for way in "FB")
    assert (forward, backward) == (12, 6)  # three blocks, two micro-batches, and recomputation
    assert seen["planned"] == pytest.approx(seen["allocated"], rel=0.05)


@each([case for case in OWN_MODEL if not waits(case)])
def test_only_a_users_model_itself_waits_for_the_device(seen):
    """In each forward pass, transformers reads whether the rows are packed."""
    assert seen["step"]["sync"] == {"stream": 2}


SGD = "--optim.class_path torch.optim.SGD --optim.init_args.momentum 0.9"
SAVES_SGD = f"{SMALL} {TEXT} {SGD} --stop-after 1 --out-dir {{folder}}/sgd"


@each([small("3090", f"{SGD} --resume {{folder}}/sgd", after=SAVES_SGD)])
def test_a_users_optimizer_resumes_with_its_state_on_the_card(seen):
    assert "after step 1" in seen["said"]
    assert seen["first"]["state_at_start"] == 0
    assert seen["state_at_start"] == seen["items"]["optimizer"] > 0
    assert seen["planned"] == pytest.approx(seen["allocated"], rel=0.03)


TWO_STEPS = "--train-steps 2 --train.eval_rows 1"
LARGER = f"{SMALL} {TEXT} {TWO_STEPS} --batch-size 64 --num-layers 4"


@pytest.mark.parametrize(
    ("case", "alone"), [(small("3090", TWO_STEPS, after=LARGER), small("3090", TWO_STEPS))], ids=str
)
def test_a_second_fit_reports_its_own_peak(seen, results, alone):
    for key in ("peak_memory_bytes", "peak_reserved_bytes"):
        first, second, own = (r["records"][-1][key] for r in (seen["first"], seen, results[alone]))
        assert first > 2 * own
        assert second == pytest.approx(own, rel=0.03)


@each(ON_THE_OLDEST_TORCH)
def test_the_oldest_torch_gets_the_fast_kernels_too(seen):
    assert seen["torch"].startswith("2.11.")
    assert seen["kernels"]["loss_head"] == "chunked_fp32_out"
    assert launches(seen["step"], "flash_bwd|cudnnBackendExecute") >= 4


@each([shipped("H100", "2xh100")])
def test_two_h100s_take_large_micro_batches_and_few_launches(seen):
    assert (seen["global_batch"], seen["micro_batch"] >= 48) == (192, True)
    assert launches(seen["step"], "ncclAllReduce") > 0
    assert launches(seen["step"]) < 4000


FLASH_64 = r"flash_(fwd|bwd).*kernel_traitsILi64E"
KERNELS = [
    (shipped("3090", "rtx3090"), "attention", "flash", FLASH_64, 16),
    (shipped("H100", "rtx3090"), "attention", "cudnn", "cudnnBackendExecute", 16),
    (shipped("3090", "rtx3090-sft"), "packed_attention", "varlen", FLASH_64, 16),
    (shipped("H100", "rtx3090-sft"), "packed_attention", "varlen", FLASH_64, 16),
    (shipped("3090", "rtx3090", compiled=False), "rope", "triton", "^_rotate$", 32),
    (shipped("3090", "rtx3090", compiled=False), "swiglu", "triton", "^_swiglu$", 16),
    (shipped("3090", "rtx3090"), "cross_entropy", "triton", "^_cross_entropy$", 1),
    (shipped("3090", "recipe-3090-en"), "muon", "batched", "StridedBatched", 45),
    (shipped("3090", "rtx3090", compiled=False), "norm", "fused", "layer_norm", 34),
    (shipped("3090", "rtx3090-moe"), "grouped_mm", "triton", "^_grouped_(rows|inner)$", 48),
    (shipped("H100", "rtx3090-moe"), "grouped_mm", "torch", "GroupProblemShape", 48),
    (small("3090", "--precision fp32 --hidden-size 400"), "attention", "efficient", "fmha", 8),
    (small("H100", "--model minimind2-moe --deterministic"), "attention", "flash", "flash_", 8),
    (small("H100", "--precision fp8"), "linear", "fp8", "cublasLtMatmul", 48),
    (small("3090", "--optimizer adamw8bit"), "adamw8bit", "triton", "^_update$", 14),
]


@pytest.mark.parametrize(("case", "operation", "name", "pattern", "least"), KERNELS, ids=str)
def test_the_kernel_that_the_run_names_is_the_one_launched(seen, operation, name, pattern, least):
    assert seen["kernels"][operation] == name
    assert f"{operation}: {name}" in seen["said"]
    assert launches(seen["step"], pattern) >= least


@each([shipped(card, "rtx3090-dpo") for card in BOTH])
def test_packed_rows_keep_their_heads_width_and_one_graph(seen):
    assert launches(seen["step"], r"flash_(fwd|bwd)") == launches(seen["step"], FLASH_64) > 0
    assert seen["graphs"] <= 3


@each([small("3090", "--optimizer adamw8bit")])
def test_8_bit_adamw_takes_about_one_launch_for_each_tensor(seen):
    assert launches(seen["step"], "^_update$") < 30
    assert launches(seen["step"]) < 700


@each([small(card, "--compile --cuda-graphs") for card in BOTH])
def test_cuda_graphs_replay_each_block(seen):
    assert launches(seen["step"], "^graph$") == 2 * 2 * 2  # blocks, passes and micro-batches
    assert "sync" not in seen["step"]
    assert seen["reserved"] <= seen["allowed"]


@each([small("H100", "--tracker tensorboard --eval-every 12", to_the_end=True)])
def test_samples_and_evaluation_build_no_cudnn_plan(seen):
    assert "held-out loss" in seen["said"]
    assert launches(seen["rest"], "flash_fwd") > 32
    assert "plan" not in seen["rest"]


# Every token that a null card chooses is 0, which would end the text.
GENERATE = "generate --checkpoint {trained} --max-new-tokens 200 --ignore-eos"


@each([Case(card, f"{GENERATE} --top-k 0 --cuda-graphs 0") for card in BOTH])
def test_generation_is_in_bf16_and_reads_the_cache_in_place(seen):
    tokens = launches(seen["rest"], "cublasGemmEx") / (4 * 8 + 1)
    assert tokens > 20
    assert launches(seen["rest"], "cublasSgem") == 0
    assert launches(seen["rest"], "_decode") >= 8 * 200


@each(
    [
        *(Case(card, GENERATE) for card in (*BOTH, "T4")),
        *(Case(card, GENERATE.replace("trained", "experts")) for card in BOTH),
        *(Case("3090", f"{GENERATE} --quantize {kind}") for kind in ("int8", "nf4")),
        Case("3090", f"{GENERATE} --quantize nf4".replace("trained", "adapted")),
        Case("3090", f"{GENERATE} --prompt w1 --prompt 'w2 w3' --prompt w4 --repetition-penalty 2"),
        *([Case("3090", GENERATE, oldest_torch=True)] if OLDEST_PYTHON.exists() else []),
    ]
)
def test_decoding_is_replayed_as_a_graph(seen):
    assert "refused" not in seen
    assert not re.search("Not using|failed", seen["said"])
    assert 199 <= launches(seen["rest"], "(?i)graph") <= 200
    assert launches(seen["rest"]) / 200 < 150


@each([Case("3090", "eval --checkpoint {trained} --task piqa --data {exam}")])
def test_an_exam_is_scored_on_the_engine(seen):
    assert "refused" not in seen
    assert launches(seen["rest"], "fmha") >= 2 * 8


@each(
    [
        Case("3090", f"eval --limit 4 --max-seq-len 512 --checkpoint {line}")
        for line in (
            "{trained} --data {chats}",
            "{trained} --data {labelled}",
            "{trained} --data {pairs} --objective dpo --reference {trained}",
            "{judge} --data {pairs}",
            "{trained} --data {prompts} --reward {judge} --max-new-tokens 4",
        )
    ]
)
def test_every_kind_of_data_is_scored_on_the_card(seen):
    assert "refused" not in seen, seen["refused"]
    assert launches(seen["rest"], "fmha") >= 2


TWO_CARDS = (("NULL_CARD_COUNT", "2"), ("CUDA_VISIBLE_DEVICES", "0,1"))


@each(
    [
        small("T4", flags, 2)
        for flags in ("--backend ddp", "--backend fsdp", "--backend fairscale", "--zero-stage=2")
    ]
)
def test_a_t4_gets_fp16_on_every_backend(seen):
    assert "has no fast bf16: using fp16" in seen["said"]
    assert seen["settings"]["precision"] == "fp16"
    assert launches(seen["step"], "fmha.*f16") > 0


@each([small("3090", "--device cuda:1", variables=TWO_CARDS)])
def test_the_current_card_is_put_back(seen):
    assert "cuda:1" in seen["said"]
    assert seen["current_card"] == 0


@each([small("3090", "--precision fp8")])
def test_an_older_card_refuses_fp8(seen):
    assert re.search("needs a card of compute capability 8.9.*RTX 3090.*bf16", seen["refused"])


BROKEN = (
    ("CC", "false"),
    ("TRITON_CACHE_DIR", "{folder}/t"),
    ("TORCHINDUCTOR_CACHE_DIR", "{folder}/i"),
)


@each([small("3090", "--compile --model minimind2-moe --optimizer adamw8bit", variables=BROKEN)])
def test_with_a_broken_compiler_the_run_says_so_and_takes_the_references(seen):
    assert "Not compiling: the compiler fails on this machine" in seen["said"]
    for operation in ("grouped_mm", "rope", "adamw8bit"):
        assert re.search(f"triton kernel for {operation} failed.*with reference", seen["said"])
        assert seen["kernels"][operation] == "reference"
    assert (seen["settings"]["compile"], seen["kernels"]["attention"]) == (False, "flash")
    assert seen["step"]["sync"]  # which also shows that the null card counts them
