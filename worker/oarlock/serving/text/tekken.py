"""What a Mistral checkpoint that has only tekken.json leaves unsaid: its named tokens and its chat format."""

import json
from pathlib import Path
from typing import Any

from oarlock.core.errors import CheckpointError
from oarlock.core.files import read_json

TEKKEN = "tekken.json"

# Files older than version 7 do not list them.
_FIRST_SPECIAL_TOKENS = (
    "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] "
    "[IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX] [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]"
)

# By the first version that has each form.
_SYSTEM = {0: "", 7: "[SYSTEM_PROMPT]{{ message.content }}[/SYSTEM_PROMPT]"}
_BEFORE_USER = {0: "{% if loop.index0 == chat.last_user %}{{ chat.system }}{% endif %}", 7: ""}
_LISTED_CALL = "{'name': call.function.name, 'arguments': call.function.arguments, 'id': call.id} | tojson"
_CALLS = {
    0: "{{ '[TOOL_CALLS][' if loop.first else ', ' }}{{ " + _LISTED_CALL + " }}{{ ']' if loop.last }}",
    11: "[TOOL_CALLS]{{ call.function.name }}[CALL_ID]{{ call.id }}[ARGS]{{ call.function.arguments | tojson }}",
    13: "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}",
}
_RESULT = {
    0: "{{ {'content': message.content, 'call_id': message.tool_call_id} | tojson }}",
    7: "{{ message.tool_call_id }}[TOOL_CONTENT]{{ message.content }}",
    13: "{{ message.content }}",
}
_TOOLS_AT = {0: "chat.last_user", 13: "chat.first_user"}
_TEMPLATE = """{%- set chat = namespace(first_user=none, last_user=none, system='') %}
{%- for message in messages %}
  {%- if message.role == 'system' %}{% set chat.system = chat.system + message.content + '\\n\\n' %}{% endif %}
  {%- if message.role == 'user' %}{% set chat.last_user = loop.index0 %}{% endif %}
  {%- if chat.first_user is none %}{% set chat.first_user = chat.last_user %}{% endif %}
{%- endfor %}{{ bos_token }}
{%- for message in messages %}
  {%- if message.role == 'system' %}$SYSTEM
  {%- elif message.role == 'user' %}
    {%- if tools and loop.index0 == $TOOLS_AT %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif -%}
    [INST]$BEFORE_USER{{ '' + message.content }}[/INST]
  {%- elif message.role == 'assistant' %}{{ message.content.rstrip(' ') }}
    {%- for call in message.tool_calls or [] %}
      {%- if call.id | length != 9 %}{{ raise_exception('the id of a call must have 9 characters') }}{% endif -%}
      $CALLS
    {%- endfor %}{{ eos_token }}
  {%- elif message.role == 'tool' %}[TOOL_RESULTS]$RESULT[/TOOL_RESULTS]
  {%- else %}{{ raise_exception('the roles are system, user, assistant and tool') }}
  {%- endif %}
{%- endfor %}"""


def tekken_files(file: Path) -> tuple[str, dict[str, Any]]:
    """The file as transformers can read it, and a tokenizer_config.json for it."""
    tekken = read_json(file)
    try:
        version = int(tekken["config"]["version"].removeprefix("v"))
    except (LookupError, TypeError, ValueError, AttributeError):
        raise CheckpointError(f"{TEKKEN} has no config.version, such as v7") from None
    if not tekken.get("special_tokens"):
        named = enumerate(_FIRST_SPECIAL_TOKENS.split())
        tekken["special_tokens"] = [{"rank": rank, "token_str": text} for rank, text in named]
    template = _TEMPLATE
    parts = {"SYSTEM": _SYSTEM, "BEFORE_USER": _BEFORE_USER, "CALLS": _CALLS, "RESULT": _RESULT, "TOOLS_AT": _TOOLS_AT}
    for name, forms in parts.items():
        template = template.replace(f"${name}", forms[max(first for first in forms if first <= version)])
    config = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "chat_template": template}
    return json.dumps(tekken), config
