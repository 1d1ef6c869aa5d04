"""The page's texts in Chinese, by their English."""

CHINESE = {
    # The frame, and signing in
    "Runs": "训练记录",
    "New run": "新建训练",
    "Chat": "对话",
    "Password": "密码",
    "Sign in": "登录",
    "That password is wrong. Try again.": "密码不正确，请重试。",
    "It is the one that `mindtrain ui` was started with.": "即启动 `mindtrain ui` 时设置的密码。",
    # New run
    "Data": "数据",
    "Files and folders": "文件和文件夹",
    "With none chosen, it trains on the built-in sample.": "不选则使用内置的示例数据。",
    "No data was found, so it trains on the built-in sample. Put text files in {folder}, or start "
    "the page with --data-dir.": (
        "没有找到数据，将使用内置示例。请把文本放入 {folder}，或用 --data-dir 指定。"
    ),
    "Objective": "训练目标",
    "Pretrain on text": "用文本预训练",
    "Fine-tune on conversations (SFT)": "用对话微调（SFT）",
    "Learn from preferences (DPO)": "偏好学习（DPO）",
    "Distil a teacher": "从教师模型蒸馏",
    "Learn from preferences (ORPO)": "偏好学习（ORPO）",
    "Learn from preferences (SimPO)": "偏好学习（SimPO）",
    "Learn from good and bad replies (KTO)": "从好坏回答中学习（KTO）",
    "Train a reward model": "训练奖励模型",
    "Learn from rewards (GRPO)": "强化学习（GRPO）",
    "Learn from rewards (PPO)": "强化学习（PPO）",
    "Rewards": "奖励设置",
    "Reward": "奖励",
    "The exact answer": "与答案完全一致",
    "The right final number": "最终数字正确",
    "Contains the answer": "包含答案",
    "Has answer tags": "带有 answer 标签",
    "For your own function or tools, copy the command and add their files.": (
        "如需自定义奖励函数或工具，请复制命令并加上相应文件。"
    ),
    "That model's name would be read as another reward. Rename it.": (
        "这个模型的名称会被误认为其他奖励，请重命名。"
    ),
    "Samples for each prompt": "每条提示的采样数",
    "Tokens in a sample": "每个样本的 token 数",
    "KL weight": "KL 权重",
    "Model": "模型",
    "Start from": "初始权重",
    "Random weights": "随机初始化",
    "Size": "规模",
    "The best for the time": "按训练时长自动选择",
    "Teacher": "教师模型",
    "Choose a model": "请选择模型",
    "LoRA rank": "LoRA 秩",
    "Frozen base": "冻结的基座",
    "Not quantized": "不量化",
    "Training": "训练",
    "Run name": "名称",
    "Length": "训练量",
    "Unit": "单位",
    "steps": "步",
    "epochs": "轮",
    "minutes": "分钟",
    "hours": "小时",
    "automatic": "自动",
    "default": "默认",
    "on": "开",
    "off": "关",
    "Optimizer": "优化器",
    "Learning rate": "学习率",
    "Tokens in a row": "序列长度",
    "Rows at a time": "批大小",
    "Gradient accumulation": "梯度累积",
    "Steps between evaluations": "评估间隔（步）",
    "Memory and speed": "显存与速度",
    "Plan for": "按哪张显卡规划",
    "This machine": "本机",
    "Precision": "精度",
    "Recompute activations": "重算激活值",
    "Weights in bf16": "权重用 bf16 存储",
    "Optimizer in host memory": "优化器放到内存",
    "Choose settings that fit": "自动适配显存",
    "Compile": "编译加速",
    "Drop duplicates": "数据去重",
    "Memory plan": "显存规划",
    "Planning. The first plan takes a few seconds.": "正在规划，第一次需要几秒钟。",
    "It fits: {peak} of {limit}.": "放得下：需要 {peak}，可用 {limit}。",
    "It does not fit: {peak} of {limit}. Turn on “Choose settings that fit”, or choose a smaller "
    "model.": "放不下：需要 {peak}，可用 {limit}。请打开“自动适配显存”，或换用更小的模型。",
    "Predicted for {count} parameters in {precision}, with {batch_size} × {grad_accum} rows of "
    "{max_seq_len} tokens in a step.": (
        "预测值：{count} 参数，{precision}，"
        "每步 {batch_size} × {grad_accum} 条序列，每条 {max_seq_len} 个 token。"
    ),
    "Weights": "权重",
    "Gradients": "梯度",
    "Sampler and KV cache": "采样器和 KV 缓存",
    "Other models": "其他模型",
    "Activations": "激活值",
    "Loss head": "损失计算",
    "Runtime and buffers": "运行时与缓冲区",
    "Command": "等价命令",
    "Start": "开始训练",
    "Copy": "复制",
    "Copied.": "已复制。",
    "It runs on this machine, and goes on when the page is closed.": (
        "训练在本机进行，关闭页面不受影响。"
    ),
    "Name the run with up to 64 letters, digits, dots and dashes.": (
        "名称最多 64 个字符，可用文字、数字、点和短横线。"
    ),
    "That name is taken. Choose another, or resume that run.": (
        "该名称已被使用。请换一个，或继续那次训练。"
    ),
    "A file that you chose has gone, or links to a place outside the page's folders. Reload the "
    "page, or add that place with --data-dir.": (
        "所选文件已不存在，或链接到了允许的文件夹之外。请刷新页面，或用 --data-dir 加入该位置。"
    ),
    "Rows and their loss mask": "训练样本与损失掩码",
    "See what the model will read, and which of it is learned.": (
        "查看模型会读到什么，其中哪些部分参与学习。"
    ),
    "Show rows": "查看样本",
    "Tokenizing. A large corpus takes minutes, and the run then reuses the work.": (
        "正在分词。大语料需要几分钟，结果会在训练时复用。"
    ),
    "Cancel": "取消",
    "Try again": "重试",
    "{documents} documents and {tokens} tokens; {skipped} records skipped.": (
        "共 {documents} 篇文档、{tokens} 个 token，跳过 {skipped} 条记录。"
    ),
    "learned": "参与学习",
    "only read": "只作上下文",
    # Runs
    "No runs yet": "还没有训练记录",
    "Start one here, or with `mindtrain fit --out-dir {folder}/NAME`.": (
        "可以在这里开始，也可以运行 `mindtrain fit --out-dir {folder}/名称`。"
    ),
    "Start your first run": "开始第一次训练",
    "Open a run by its name. Tick two or more to compare them.": (
        "点击名称查看详情，勾选两个或更多即可对比。"
    ),
    "Preparing": "准备中",
    "Running": "训练中",
    "Finished": "已完成",
    "Stopped": "已停止",
    "Failed": "失败",
    "Killed": "被终止",
    "Not running": "未运行",
    "Step": "步数",
    "Loss": "损失",
    "Held-out loss": "验证损失",
    "Held-out reward": "验证奖励",
    "Tokens per second": "每秒 token 数",
    "Tokens/s": "token/秒",
    "Peak memory": "峰值显存",
    "Peak memory, GiB": "峰值显存（GiB）",
    "Time left": "剩余时间",
    "training": "训练集",
    "held out": "验证集",
    "Compare": "对比",
    "Compare {name}": "对比 {name}",
    "Compare runs": "对比训练",
    "Nothing to compare": "没有可对比的训练",
    "Tick two to eight runs in the list.": "请在列表中勾选 2 到 8 个训练。",
    "Back to the runs": "返回训练记录",
    "What differs": "差异",
    "Comparing their settings.": "正在对比配置。",
    "loss, last tenth": "损失（最后十分之一）",
    "held-out loss": "验证损失",
    "reward, last tenth": "奖励（最后十分之一）",
    "held-out reward": "验证奖励",
    "bits per byte": "每字节比特数",
    "target tokens/s": "每秒目标 token 数",
    "peak memory": "峰值显存",
    "largest gap in loss": "损失的最大差距",
    # One run
    "There is no such run": "找不到这次训练",
    "It may have been moved or deleted.": "它可能已被移动或删除。",
    "Stop": "停止",
    "Resume": "继续训练",
    "It is reading the data and building the model. The log shows how far it is.": (
        "正在读取数据并构建模型，进度见日志。"
    ),
    "It is saving a checkpoint, and will then stop.": "正在保存检查点，随后停止。",
    "It has stopped. Resume goes on from its last checkpoint, as if it never had.": (
        "训练已停止。“继续训练”会从最新的检查点接着练，结果与不中断相同。"
    ),
    "Its process ended without a word, as when memory runs out. Resume goes on from its last "
    "checkpoint.": "进程意外退出，常见原因是内存耗尽。“继续训练”会从最新的检查点接着练。",
    "It has failed. Mend the cause, and then resume it or start a new run.": (
        "训练失败。排除原因后，可以继续训练或新建训练。"
    ),
    "It ended before it began to train. Start a new run, which may have the same name.": (
        "训练尚未开始就结束了。请新建训练，名称可以不变。"
    ),
    "The page cannot reach that run's process. Stop it where it was started.": (
        "页面无法控制该进程，请在启动它的地方停止。"
    ),
    "That is already under way. Wait until it ends.": "该操作正在进行，请等它结束。",
    "Samples": "生成样例",
    "Step {step}": "第 {step} 步",
    "One appears at each evaluation, unless the run has --tracker none.": (
        "每次评估生成一条（使用 --tracker none 时除外）。"
    ),
    "Log": "日志",
    "Nothing has been logged yet.": "还没有日志。",
    "Evaluate": "评估",
    "Text or exam": "文本或考题",
    "Task": "任务",
    "Loss on a text": "文本上的损失",
    "Choose the text or the exam first.": "请先选择文本或考题。",
    "Export": "导出",
    "This checkpoint is already exported: {path}": "该检查点已导出：{path}",
    "Format": "格式",
    "Hugging Face, for transformers and vLLM": "Hugging Face，用于 transformers 和 vLLM",
    "GGUF, for llama.cpp and Ollama": "GGUF，用于 llama.cpp 和 Ollama",
    "PEFT, a LoRA run's adapter": "PEFT，LoRA 适配器",
    "Working. It goes on when the page is closed.": "进行中，关闭页面不受影响。",
    "It was ended before it had a result. Try again.": "还没有结果就被终止了，请重试。",
    "Messages": "提示信息",
    "It uses the newest checkpoint.": "使用最新的检查点。",
    "Wait for the first checkpoint, or stop the run to save one.": (
        "请等待第一个检查点，或停止训练以立即保存。"
    ),
    # Chat
    "No model to talk to yet": "还没有可以对话的模型",
    "A run appears here once it has saved a checkpoint.": "训练保存检查点后就会出现在这里。",
    "Second model": "第二个模型",
    "Side by side": "并排对比",
    "New chat": "新对话",
    "Choose a model above.": "请在上方选择模型。",
    "Loading the model. A large one takes a minute.": "正在加载模型，大模型需要一分钟左右。",
    "Ready. Write a message below.": "已就绪，请在下方输入消息。",
    "This model has not learned to chat, so it continues your text. Fine-tune it on conversations "
    "to change that.": "这个模型还没有学过对话，只会续写你的文字。用对话数据微调后即可聊天。",
    "Message": "消息",
    "Send": "发送",
    "Settings": "设置",
    "Temperature": "温度",
    "Reasoning": "思考过程",
    "As the model has it": "模型默认",
    "System message": "系统提示",
    "Tools, as JSON": "工具（JSON）",
    "Tool call": "工具调用",
    "Tool result": "工具结果",
    "The page runs no tools. Your next message is the result of {name}.": (
        "页面不会执行工具。你的下一条消息将作为 {name} 的结果。"
    ),
    "The tools in the settings are not valid JSON. Mend them, or remove them.": (
        "设置中的工具不是有效的 JSON，请修改或删除。"
    ),
    "Cut off at the length limit.": "已达到长度上限。",
    "That is more than this model's context holds. Shorten it, or start a new chat.": (
        "超出了模型的上下文长度。请缩短消息，或开始新对话。"
    ),
    "The model's process has ended. Reload the page to start it again.": (
        "模型进程已退出，刷新页面即可重新启动。"
    ),
    "The command was ended, perhaps for lack of memory.": "命令被终止，可能是内存不足。",
}
