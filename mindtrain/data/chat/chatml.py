"""The chat template of a tokenizer that has none."""

# These write tools, calls and reasoning, also as plain text for a template that lacks them.
MACROS = r"""
{%- macro toolbox(tools) -%}
    {{- 'You can call these functions:\n<tools>\n' }}
    {%- for tool in tools %}{{ tool | tojson }}{{ '\n' }}{% endfor %}
    {{- '</tools>\nWrite a call as JSON with its name and arguments, in a tool_call tag.' }}
{%- endmacro %}
{%- macro thought(text) %}{{ '<think>\n' + text + '\n</think>\n\n' }}{% endmacro %}
{%- macro calls(message) -%}
    {%- for call in message.tool_calls %}
        {%- set function = call.function if call.function is defined else call %}
        {{- '\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>\n{"name": ' }}{{ function.name | tojson }}{{ ', "arguments": ' }}
        {{- function.arguments if function.arguments is string else function.arguments | tojson }}
        {{- '}\n</tool_call>' }}
    {%- endfor %}
{%- endmacro %}
"""
END = "<|im_end|>"
CHATML = (
    MACROS
    + r"""
{%- if tools and messages[0].role != 'system' %}
    {{- '<|im_start|>system\n' + toolbox(tools) + '<|im_end|>\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\n' }}
    {%- if message.reasoning_content %}{{ thought(message.reasoning_content) }}{% endif %}
    {{- message.content or '' }}
    {%- if tools and loop.first and message.role == 'system' %}
        {{- '\n\n' + toolbox(tools) }}
    {%- endif %}
    {%- if message.tool_calls %}{{ calls(message) }}{% endif %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\n' }}{% endif %}
"""
).strip()
