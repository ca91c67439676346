"""Has stock clients finish real jobs against a server that it starts: tool loops, typed replies, an eval and a load.

Run it with the Python of an environment that has the clients; docs/http.md lists them. It calls only that server.
"""

import argparse
import asyncio
import json
import os
import socket
import subprocess
import sys
import tempfile
import traceback
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

OFFLINE = {
    **{f"LITELLM_LOCAL_{name}": "True" for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "BLOG_POSTS")},
    **{f"LITELLM_LOCAL_{name}": "True" for name in ("AUTOROUTER_PRESETS", "POLICY_TEMPLATES")},
    **dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"], "1"),
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "OTEL_SDK_DISABLED": "true",
    "OPENAI_API_KEY": "unused",
    "ANTHROPIC_API_KEY": "unused",
}
# For SmolLM2, whose own template has no tools. A forced call is then kept to this syntax by a grammar.
TEMPLATE = """
{%- if tools %}<|im_start|>system
Tools: {{ tools | tojson }}
Call one as <tool_call>
{"name": NAME, "arguments": OBJECT}
</tool_call><|im_end|>
{% endif %}
{%- for message in messages %}<|im_start|>{{ message.role }}
{{ message.content or "" }}
{%- for call in message.tool_calls or [] %}<tool_call>
{{ {"name": call.function.name, "arguments": call.function.arguments} | tojson }}
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{%- if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
QUESTION = "Is the tide high or low in Cork?"
EVAL = [
    {"question": "The capital of France is", "choices": ["Paris", "a small town in Peru", "café ☕"], "answer": 0},
    {"question": "Water freezes at", "choices": ["noon on Tuesdays", "zero degrees Celsius"], "answer": 1},
]
NAME = "model"
calls: list[str] = []


class Tide(BaseModel):
    port: Literal["Cork", "Oslo"]
    state: Literal["high", "low"]


def tide(port: Literal["Cork", "Oslo"]) -> str:
    """Gives the state of the tide at a port."""
    calls.append(port)
    return "high"


def agents(url: str, folder: Path) -> None:
    from agents import Agent, ModelSettings, OpenAIChatCompletionsModel, OpenAIResponsesModel, Runner, function_tool
    from openai import AsyncOpenAI

    opening = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]["<"]

    async def run(api: type, streamed: bool) -> None:
        settings = ModelSettings(tool_choice="required", parallel_tool_calls=False, temperature=0, max_tokens=99)
        settings.extra_body = {"logit_bias": {opening: -100}}  # Or so small a model would call the tool for ever.
        model = api(NAME, AsyncOpenAI(base_url=f"{url}/v1"))
        agent = Agent(
            "Pilot", "Be brief.", model=model, model_settings=settings, tools=[function_tool(tide)], output_type=Tide
        )
        result = Runner.run_streamed(agent, QUESTION) if streamed else await Runner.run(agent, QUESTION)
        if streamed:
            assert [event async for event in result.stream_events()]
        assert calls.pop() and isinstance(result.final_output, Tide)

    for api in (OpenAIResponsesModel, OpenAIChatCompletionsModel):
        for streamed in (False, True):
            asyncio.run(run(api, streamed))


def langchain(url: str, folder: Path) -> None:
    from langchain_anthropic import ChatAnthropic
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    shared = {"model": NAME, "temperature": 0, "max_tokens": 99}
    for model in (
        ChatOpenAI(base_url=f"{url}/v1", **shared),
        ChatOpenAI(base_url=f"{url}/v1", use_responses_api=True, streaming=True, **shared),
        ChatAnthropic(base_url=url, streaming=True, **shared),
    ):
        asked = model.bind_tools([tool(tide)], tool_choice="tide").invoke(QUESTION)
        history = [("user", QUESTION), asked, *map(tool(tide).invoke, asked.tool_calls)]
        assert calls.pop() and isinstance(
            model.with_structured_output(Tide, method="json_schema").invoke(history), Tide
        )


def litellm(url: str, folder: Path) -> None:
    import litellm

    litellm.telemetry = False
    parameters = {"type": "object", "properties": {"port": {"enum": ["Cork", "Oslo"]}}, "required": ["port"]}
    tools = [
        {"type": "function", "function": {"name": "tide", "parameters": parameters | {"additionalProperties": False}}}
    ]
    for provider, base in (("hosted_vllm", f"{url}/v1"), ("openai", f"{url}/v1"), ("anthropic", url)):
        history = [{"role": "user", "content": QUESTION}]
        shared = {"model": f"{provider}/{NAME}", "api_base": base, "messages": history, "temperature": 0}
        forced = {"type": "function", "function": {"name": "tide"}}
        chunks = litellm.completion(**shared, tools=tools, tool_choice=forced, max_tokens=99, stream=True)
        history.append(asked := litellm.stream_chunk_builder(list(chunks)).choices[0].message)
        for call in asked.tool_calls:
            history.append(
                {"role": "tool", "tool_call_id": call.id, "content": tide(json.loads(call.function.arguments)["port"])}
            )
        reply = litellm.completion(**shared, response_format=Tide, max_tokens=99)
        assert calls.pop() and Tide.model_validate_json(reply.choices[0].message.content)
        try:
            litellm.completion(**shared, max_tokens=2047)
        except litellm.ContextWindowExceededError:
            continue
        raise AssertionError("a call past the context was answered")


def lm_eval(url: str, folder: Path) -> None:
    import torch
    from lm_eval import simple_evaluate
    from transformers import AutoModelForCausalLM, AutoTokenizer

    Path("eval.jsonl").write_text("\n".join(map(json.dumps, EVAL)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "eval.jsonl"}, "cache_dir": "cache"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "question",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}],
    }
    arguments = {"model": NAME, "tokenizer": str(folder), "base_url": f"{url}/v1/completions"}
    results = simple_evaluate("local-completions", arguments, [task], batch_size=4, bootstrap_iters=0)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained(folder, dtype="float32"),
    )
    errors = []
    for sample in results["samples"]["local"]:
        for (context, ending), (got, _) in zip(sample["arguments"], sample["filtered_resps"], strict=True):
            start, ids = len(tokenizer.encode(context)), tokenizer.encode(context + ending)
            with torch.no_grad():
                logprobs = model(torch.tensor([ids])).logits[0].log_softmax(-1)
            errors.append(abs(got - sum(float(logprobs[at - 1, ids[at]]) for at in range(start, len(ids)))))
    print(f"{len(errors)} loglikelihoods are within {max(errors):.1e} of transformers' in float32")
    assert max(errors) < 1e-3


def guidellm(url: str, folder: Path) -> None:
    flags = {
        "backend": f"kind=openai_http,target={url}",
        "tokenizer": f"kind=huggingface_auto,model={folder}",
        "profile": "kind=sweep",
        "constraint": "kind=max_requests,count=2",
        "data": "kind=synthetic_text,prompt_tokens=16,output_tokens=4",
    }
    command = [sys.executable, "-m", "guidellm", "run", *(f"--{name}={value}" for name, value in flags.items())]
    subprocess.run(
        command, env=os.environ | {"GUIDELLM__MAX_WORKER_PROCESSES": "1"}, check=True, stdout=subprocess.DEVNULL
    )
    runs = json.loads(Path("benchmarks.json").read_text())["benchmarks"]
    requests = [run["requests"] for run in runs]
    counts = [request["output_tokens"] for each in requests for request in each["successful"]]
    print(f"{len(runs)} rates, {len(counts)} requests")
    assert set(counts) == {4} and not any(each["errored"] for each in requests)


CHECKS = {check.__name__: check for check in (agents, langchain, litellm, lm_eval, guidellm)}


@contextmanager
def serving(python: Path, folder: Path):
    """On the CPU, whose float32 can be compared closely with transformers'."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    Path("tools.jinja").write_text(TEMPLATE)
    flags = ["--device=cpu", "--port=0", f"--openai-port={port}", f"--served-model-name={NAME}", "--max-context=2048"]
    flags += ["--kv-tokens=8192", "--max-streams=8", "--chat-template=tools.jinja", "--tool-call-parser=hermes"]
    with subprocess.Popen([python, "-m", "oarlock", "serve", folder, *flags], stdout=subprocess.PIPE) as server:
        try:
            if not server.stdout.readline():
                sys.exit("the server did not start")
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()


def refuse_other_hosts(event: str, arguments: tuple) -> None:
    if event == "socket.getaddrinfo" and arguments[0] not in ("127.0.0.1", b"127.0.0.1"):
        raise OSError(f"a client tried to reach {arguments[0]}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a local copy of SmolLM2-135M-Instruct")
    parser.add_argument("--python", type=Path, default=Path(".venv/bin/python"), help="the one that has Oarlock")
    parser.add_argument("--only", nargs="+", choices=CHECKS, default=list(CHECKS))
    args = parser.parse_args()
    python, folder, failed = args.python.absolute(), args.folder.absolute(), False
    os.environ.update(OFFLINE)
    sys.addaudithook(refuse_other_hosts)
    with tempfile.TemporaryDirectory() as scratch, chdir(scratch), serving(python, folder) as url:
        for name in args.only:
            try:
                CHECKS[name](url, folder)
                print(f"{name}: passed", flush=True)
            except Exception:
                print(f"{name}: FAILED\n{traceback.format_exc(-4)}", flush=True)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
