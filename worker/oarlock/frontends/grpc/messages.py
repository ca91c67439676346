"""The messages of oarlock.v1.Generation to the Service's types, and back."""

from typing import Any

from msgspec import DecodeError, json, to_builtins
from msgspec.structs import asdict

from oarlock.api import generation_pb2 as pb
from oarlock.api.limits import MAX_MESSAGES, MAX_PROMPT_CHARACTERS, MAX_TOOLS
from oarlock.serving.errors import InvalidArgument
from oarlock.serving.fleet.fleet import Fleet
from oarlock.serving.fleet.status import ReplicaStatus, replica_statuses
from oarlock.serving.requests.checks import check_characters, check_count
from oarlock.serving.service import Service
from oarlock.serving.types import (
    ChatMessage,
    CompletionEvent,
    GenerateRequest,
    Logprobs,
    ScoreRequest,
    Scores,
    ToolCall,
)


def read_generate_request(message: pb.GenerateRequest, stream: bool) -> GenerateRequest:
    return GenerateRequest(stream=stream, **given_fields(message))


def read_score_request(message: pb.ScoreRequest) -> ScoreRequest:
    return ScoreRequest(**given_fields(message))


def given_fields(message: pb.GenerateRequest | pb.ScoreRequest) -> dict[str, Any]:
    """Both sides have the same names. Lists of numbers are not copied here, since their lengths are still unchecked."""
    fields = {field.name: value for field, value in message.ListFields() if field.name != "request_id"}
    if "messages" in fields:
        check_count("messages", message.messages, MAX_MESSAGES)
        fields["messages"] = [_read_message(turn) for turn in message.messages]
    if "tools" in fields:
        check_count("tools", message.tools, MAX_TOOLS)
        check_characters("tools", sum(map(len, message.tools)), MAX_PROMPT_CHARACTERS)
        fields["tools"] = [_read_object(f"tools[{index}]", tool) for index, tool in enumerate(message.tools)]
    if "chat_template_kwargs" in fields:
        check_characters("chat_template_kwargs", len(message.chat_template_kwargs), MAX_PROMPT_CHARACTERS)
        fields["chat_template_kwargs"] = _read_object("chat_template_kwargs", message.chat_template_kwargs)
    if "choices" in fields:
        fields["choices"] = fields["choices"].texts
    return fields


def _read_message(turn: pb.ChatMessage) -> ChatMessage:
    calls = [ToolCall(call.id, call.name, call.arguments) for call in turn.tool_calls]
    return ChatMessage(turn.role, turn.content, turn.reasoning, calls, turn.tool_call_id, turn.name)


def _read_object(field: str, text: str) -> dict[str, Any]:
    try:
        return json.decode(text, type=dict[str, Any])
    except (DecodeError, RecursionError) as error:
        raise InvalidArgument(f"{field} must be a JSON object: {error}") from error


def completion(event: CompletionEvent) -> pb.Completion:
    message = pb.Completion()  # Assigning costs less than passing keywords.
    message.index, message.text = event.index, event.text
    message.prompt_tokens, message.cached_tokens = event.prompt_tokens, event.cached_tokens
    message.token_ids.extend(event.token_ids)
    if event.logprobs:
        _add_logprobs(message, event.logprobs)
    if event.reasoning or event.reasoning_tokens:
        message.reasoning, message.reasoning_tokens = event.reasoning, event.reasoning_tokens
    for call in event.tool_calls:
        message.tool_calls.add(**asdict(call))
    if event.prompt:
        message.prompt.CopyFrom(score_response(event.prompt))
    if event.finish_reason:
        message.finish_reason, message.matched_stop = event.finish_reason, event.matched_stop
    return message


def generate_response(events: list[CompletionEvent]) -> pb.GenerateResponse:
    return pb.GenerateResponse(choices=map(completion, sorted(events, key=lambda event: event.index)))


def score_response(scores: Scores) -> pb.ScoreResponse:
    message = pb.ScoreResponse(token_ids=scores.token_ids)
    if scores.logprobs:
        _add_logprobs(message, scores.logprobs)
    return message


def model_info(service: Service) -> pb.ModelInfo:
    model, fleet = service.model, service.fleet
    return pb.ModelInfo(
        name=model.name,
        vocab_size=model.vocab_size,
        ranks=model.settings.gpus,
        replicas=model.settings.replicas,
        has_tokenizer=bool(model.encoder),
        has_chat_template=bool(model.chat and model.chat.template),
        used_pages=sum(replica.used_pages for replica in fleet.router.replicas),
        adapters=sorted(fleet.adapters.named),
        **asdict(fleet.require_open()),
    )


def status(fleet: Fleet) -> pb.Status:
    return pb.Status(replicas=map(_replica_status, replica_statuses(fleet)), waiting_requests=fleet.router.waiting)


def _replica_status(replica: ReplicaStatus) -> pb.ReplicaStatus:
    fields = to_builtins(replica)
    del fields["preemptions"]  # Only a metric.
    return pb.ReplicaStatus(guesses=fields.pop("draft_tokens"), right_guesses=fields.pop("accepted_tokens"), **fields)


def _add_logprobs(message: pb.Completion | pb.ScoreResponse, logprobs: Logprobs) -> None:
    message.logprobs.extend(logprobs.chosen)
    for token_ids, values in logprobs.top():
        message.top_logprobs.add(token_ids=token_ids, logprobs=values)
