"""Tools, calls, results and reasoning as plain text, for a template that would drop them."""

from collections.abc import Collection

# The parts of a conversation that a template may not know.
TOOLS, CALLS, RESULTS, REASONING = "tools", "tool calls", "tool results", "reasoning"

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
_REWRITING = r"""
{%- set plain = namespace(messages=[]) %}
{%- if 'tools' in unknown and tools and messages[0].role != 'system' %}
    {%- set plain.messages = [{'role': 'system', 'content': toolbox(tools)}] %}
{%- endif %}
{%- for m in messages %}
    {%- set turn = namespace(role=m.role, text=m.content or '') %}
    {%- if 'tool results' in unknown and m.role == 'tool' %}
        {%- set turn.role = 'user' %}
        {%- set turn.text = '<tool_response>\n' + turn.text + '\n</tool_response>' %}
    {%- endif %}
    {%- if 'tool calls' in unknown and m.tool_calls %}
        {%- set turn.text = turn.text + calls(m) %}
    {%- endif %}
    {%- if 'reasoning' in unknown and m.reasoning_content %}
        {%- set turn.text = thought(m.reasoning_content) + turn.text %}
    {%- endif %}
    {%- if 'tools' in unknown and tools and loop.first and m.role == 'system' %}
        {%- set turn.text = turn.text + '\n\n' + toolbox(tools) %}
    {%- endif %}
    {%- if turn.text == (m.content or '') %}
        {%- set plain.messages = plain.messages + [m] %}
    {%- elif m.tool_calls and 'tool calls' not in unknown %}
        {%- set plain.messages = plain.messages + [
            {'role': turn.role, 'content': turn.text, 'tool_calls': m.tool_calls}] %}
    {%- elif m.reasoning_content and 'reasoning' not in unknown %}
        {%- set plain.messages = plain.messages + [
            {'role': turn.role, 'content': turn.text, 'reasoning_content': m.reasoning_content}] %}
    {%- else %}
        {%- set plain.messages = plain.messages + [{'role': turn.role, 'content': turn.text}] %}
    {%- endif %}
{%- endfor %}
{%- set messages = plain.messages %}
"""
_END = "{#- The model's own template follows. -#}\n"


def extended(source: str, unknown: Collection[str]) -> str:
    """Returns a template that writes these parts as `ChatTemplate` does, for other programs."""
    return f"{{%- set unknown = {sorted(unknown)} %}}{MACROS}{_REWRITING}{_END}{source}"


def unextended(source: str) -> str:
    return source.rpartition(_END)[2]
