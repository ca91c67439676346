"""vLLM's messages to the Service's types, and back."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any

from smg_grpc_proto import vllm_engine_pb2 as vllm

from oarlock.core.requests import Sampling
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.model import ServedModel
from oarlock.serving.types import ANY_OBJECT, CompletionEvent, GenerateRequest, Logprobs, Scores

_LARGEST_INT32 = 2**31 - 1
# Any other field that is set would change the answer, and is refused. Those on special tokens and on the stop string
# in the output are for whoever turns the ids into text.
_REQUEST_FIELDS = {"request_id", "tokenized", "text", "sampling_params", "stream"}
_SAMPLING_FIELDS = {
    "temperature", "top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty",
    "min_tokens", "prompt_logprobs",
    "max_tokens", "stop", "stop_token_ids", "ignore_eos", "n", "logprobs", "seed", "logit_bias",
    "skip_special_tokens", "spaces_between_special_tokens", "include_stop_str_in_output", "grammar_from_first_token",
    "json_schema", "json_object", "regex", "choice", "grammar", "structural_tag",
}  # fmt: skip


def read_request(request: Any) -> GenerateRequest:
    """Zero means unset, except where a field has presence."""
    given = request.sampling_params
    for message, known in ((request, _REQUEST_FIELDS), (given, _SAMPLING_FIELDS)):
        if others := [field.name for field, _ in message.ListFields() if field.name not in known]:
            raise InvalidArgument(f"{others[0]} is not supported")
    return GenerateRequest(
        prompt=request.text if request.HasField("text") else None,
        token_ids=request.tokenized.input_ids,
        stream=request.stream,
        max_tokens=given.max_tokens if given.HasField("max_tokens") else None,
        min_tokens=given.min_tokens,
        prompt_logprobs=given.prompt_logprobs if given.HasField("prompt_logprobs") else None,
        n=given.n or 1,
        seed=given.seed % 2**64 if given.HasField("seed") else None,
        logprobs=given.logprobs if given.HasField("logprobs") else None,
        temperature=given.temperature if given.HasField("temperature") else 1.0,
        top_k=min(given.top_k, _LARGEST_INT32),
        top_p=given.top_p or 1.0,
        min_p=given.min_p,
        repetition_penalty=given.repetition_penalty or 1.0,
        presence_penalty=given.presence_penalty,
        frequency_penalty=given.frequency_penalty,
        logit_bias=given.logit_bias,
        stop=given.stop,
        stop_token_ids=given.stop_token_ids,
        ignore_eos=given.ignore_eos,
        constraint_after_reasoning=not given.grammar_from_first_token,
        **_constraint(given),
    )


def _constraint(given: Any) -> dict[str, Any]:
    match field := given.WhichOneof("constraint"):
        case "json_schema" | "regex" | "grammar" | "structural_tag":
            return {field: getattr(given, field)}
        case "choice":
            return {"choices": given.choice.choices}
    return {"json_schema": ANY_OBJECT} if given.json_object else {}


class Responses:
    """Of one call. In a stream every token goes out in a chunk, and a choice's `complete` has its total count."""

    def __init__(self, streamed: bool) -> None:
        self._streamed = streamed
        self._totals: Counter[int] = Counter()

    def of(self, event: CompletionEvent) -> Iterator[Any]:
        token_ids, index = event.token_ids, event.index
        self._totals[index] += len(token_ids)
        shared: dict[str, Any] = {
            "index": index,
            "prompt_tokens": event.prompt_tokens,
            "cached_tokens": event.cached_tokens,
        }
        shared["input_logprobs"] = event.prompt and _input_logprobs(event.prompt)
        logprobs = _logprobs(token_ids, event.logprobs) if event.logprobs else None
        if self._streamed and token_ids:
            chunk = vllm.GenerateStreamChunk(
                token_ids=token_ids, completion_tokens=len(token_ids), output_logprobs=logprobs, **shared
            )
            yield vllm.GenerateResponse(chunk=chunk)
        if event.finish_reason:
            complete = vllm.GenerateComplete(
                output_ids=token_ids,
                finish_reason=event.finish_reason,
                completion_tokens=self._totals[index],
                output_logprobs=logprobs,
                **shared,
            )
            if event.matched_stop:
                complete.matched_stop_str = event.matched_stop
            elif event.finish_reason == "stop":
                complete.matched_token_id = token_ids[-1]
            yield vllm.GenerateResponse(complete=complete)


def model_info(model: ServedModel, context: int) -> Any:
    sampling, neutral = model.defaults.sampling, Sampling(temperature=1.0)
    names = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
    defaults = {name: getattr(sampling, name) for name in names if getattr(sampling, name) != getattr(neutral, name)}
    return vllm.GetModelInfoResponse(
        model_path=model.settings.model,
        served_model_name=model.name,
        tokenizer_path=str(model.source.resolve()),
        is_generation=True,
        max_context_length=context,
        max_req_input_len=context - 1,
        vocab_size=model.vocab_size,
        eos_token_ids=sorted(model.eos_ids),
        default_sampling_params_json=json.dumps(defaults) if defaults else "",
    )


def _input_logprobs(prompt: Scores) -> Any:
    """Its lists have an empty entry for the first token."""
    rest = _logprobs([], prompt.logprobs or Logprobs())
    return vllm.InputLogProbs(
        token_logprobs=[{}, *({"value": value} for value in rest.token_logprobs)],
        token_ids=prompt.token_ids,
        top_logprobs=[{}, *rest.top_logprobs] if rest.top_logprobs else [],
    )


def _logprobs(token_ids: list[int], logprobs: Logprobs) -> Any:
    tops = [vllm.TopLogProbs(values=values, token_ids=top_ids) for top_ids, values in logprobs.top()]
    return vllm.OutputLogProbs(token_logprobs=logprobs.chosen, token_ids=token_ids, top_logprobs=tops)
