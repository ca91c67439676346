"""The driver's text path alone: a request becomes a prompt, and chosen tokens become its reply."""

import asyncio
import json
from contextlib import closing
from functools import cached_property
from typing import NamedTuple

import numpy as np
from llguidance import LLTokenizer

from oarlock.core.requests import Output
from oarlock.engine.grammar.matcher import Matcher
from oarlock.serving.requests.choice import Choice
from oarlock.serving.requests.prompts import Prompts
from oarlock.serving.text.reader import ReplyReader
from oarlock.serving.types import ChatMessage, GenerateRequest
from tests.serving.toy import toy_model
from tests.support import syntaxes

HELLO = [ChatMessage("user", "Hello")]


class Parsed(NamedTuple):
    reasoning: str
    text: str
    calls: list[tuple[str, str]]
    finish: str

    @property
    def loaded_calls(self):
        return [(name, json.loads(arguments)) for name, arguments in self.calls]


def tool(name, **schema):
    return {"type": "function", "function": {"name": name, "parameters": {"type": "object"} | schema}}


class Talk:
    def __init__(self, folder, files=None, **settings):
        self.model = toy_model(folder, files, vocab_size=50_000, **settings)
        self.encoder = self.model.encoder

    def prepare(self, **fields):
        self.request = GenerateRequest(
            **({} if {"prompt", "token_ids"} & fields.keys() else {"messages": HELLO}) | fields
        )
        with closing(Prompts(self.model)) as prompts:
            self.prompt = asyncio.run(prompts.prepare(self.request, 0, self.model.context))
        return self

    def encode(self, text):
        """Up to the first token that would end the reply."""
        token_ids = self.encoder.tokenizer.encode(text, add_special_tokens=False).ids
        ends = [index for index, token in enumerate(token_ids) if token in self.ends]
        return token_ids[: ends[0] + 1] if ends else token_ids

    @property
    def ends(self):
        return self.model.eos_ids | self.prompt.end_ids

    def events(self, token_ids, sizes=None):
        """An event for each group of tokens."""
        reader = ReplyReader(self.encoder, self.prompt.format, self.request, self.prompt.token_ids, self.request.stop)
        choice, sizes, at = Choice(0, 1, reader), iter(sizes or ()), 0
        while not choice.finish:
            group = token_ids[at : (at := at + next(sizes, len(token_ids)))]
            finish = None if at < len(token_ids) else "stop" if token_ids[-1] in self.ends else "length"
            choice.add(Output(0, group, finish=finish))
            yield choice.take()

    def parse(self, reply, sizes=None):
        """`reply` is text or token ids."""
        events, calls = list(self.events(self.encode(reply) if isinstance(reply, str) else reply, sizes)), []
        for delta in (delta for event in events for delta in event.tool_calls):
            assert bool(delta.id) == bool(delta.name) == (delta.index == len(calls))
            calls += [(delta.name, "")] if delta.name else []
            calls[delta.index] = calls[delta.index][0], calls[delta.index][1] + delta.arguments
        reasoning, text = ("".join(getattr(event, part) for event in events) for part in ("reasoning", "text"))
        return Parsed(reasoning, text, calls, events[-1].finish_reason)

    @cached_property
    def _vocabulary(self):
        return LLTokenizer(self.model.chat.vocabulary.decode(), eos_token=list(self.model.drawable_eos_ids))

    def steer(self, choose, most=5000):
        """The tokens that `choose(allowed, so_far)` draws under the constraint, until it returns None or ends."""
        matcher, token_ids = Matcher(self._vocabulary, self.prompt.constraint), []
        while len(token_ids) < most and not (token_ids and token_ids[-1] in self.ends):
            bits = np.unpackbits(np.frombuffer(matcher.mask_after(token_ids[-1:]), np.uint8), bitorder="little")
            if (token := choose(bits[: self.encoder.token_limit].nonzero()[0].tolist(), token_ids)) is None:
                break
            token_ids.append(token)
        return token_ids

    def allows(self, text):
        wanted = self.encode(text)
        return self.steer(lambda allowed, said: wanted[len(said)] if wanted[len(said)] in allowed else None) == wanted

    def wander(self, pick):
        """At random, but with a taste for whatever closes something."""
        closers = {*self.encoder.added_tokens.values(), *self.encode('"}]')}

        def choose(allowed, said):
            if len(allowed) > 100 and pick.random() < 0.3:
                if near := sorted(closers.intersection(allowed)):
                    return pick.choice(near)
                return None if not said else pick.choice(allowed)
            return pick.choice(allowed)

        return self.steer(choose)


def family_talk(tmp_path_factory, name, **settings):
    return Talk(tmp_path_factory.mktemp("talk"), syntaxes.files(name), **settings)
