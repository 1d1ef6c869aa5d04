"""Ollama's Modelfile. Its templates are Go's, so ours is read off what the Jinja one renders."""

import json
import re

from mindtrain.data.chat.template import ChatTemplate
from mindtrain.errors import DataError
from mindtrain.interop.writing.job import Job

_CONTENT = "\ufdd0"


def modelfile(job: Job, file_name: str) -> str:
    template = _turns(job.chat) if job.tokenizer.chat_template else "{{ .Prompt }}"
    stops = job.chat.stop_ids
    lines = [
        f"FROM {json.dumps('./' + file_name, ensure_ascii=False)}",
        # With none, Ollama looks for one that it knows in the GGUF.
        *([f'TEMPLATE """{template}"""'] if template and '"""' not in template else []),
        *(f"PARAMETER stop {json.dumps(job.tokenizer.spelling(token))}" for token in stops),
        f"PARAMETER num_ctx {min(8192, job.config.trained_length or job.config.max_positions)}",
    ]
    return "\n".join(lines) + "\n"


def _turns(chat: ChatTemplate) -> str | None:
    def render(*roles: str, prompt: bool = False) -> str:
        return chat.render([{"role": role, "content": _CONTENT} for role in roles], prompt=prompt)

    try:
        system, asked, alone = render("system"), render("system", "user"), render("user")
        answered, prompted = render("system", "user", "assistant"), render("user", prompt=True)
    except DataError:
        return None
    user = asked.removeprefix(system)
    if not (answered.startswith(asked) and user != asked and alone.endswith(user)):
        return None

    def go(text: str) -> str:
        return re.sub(r"\{\{", '{{ "{{" }}', text).replace(_CONTENT, "{{ .Content }}")

    return (
        f"{{{{ if not .System }}}}{go(alone.removesuffix(user))}{{{{ end }}}}"
        f'{{{{ range .Messages }}}}{{{{ if eq .Role "system" }}}}{go(system)}'
        f'{{{{ else if eq .Role "assistant" }}}}{go(answered.removeprefix(asked))}'
        f"{{{{ else }}}}{go(user)}{{{{ end }}}}{{{{ end }}}}{go(prompted.removeprefix(alone))}"
    )
