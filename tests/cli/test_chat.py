import json
import subprocess

from tests.cli.process import COMMAND, oarlock
from tests.serving.stand_in import emits
from tests.serving.toy import EOS, byte_ids, ids
from tests.support import syntaxes


def test_chat_keeps_its_history_and_survives_a_refusal(drive):
    answer = [*ids("a"), *byte_ids(b"\x1b"), *ids("b"), EOS]
    with drive(emits(answer), context=200, settings={"api_key": ("k",)}) as (client, replica):
        typed = f"Hello\n{'b' * 300}\nHello\n/clear\nHello\n"
        chat = subprocess.run(
            [*COMMAND, "chat", client.address, "--api-key=k"], input=typed, text=True, capture_output=True
        )
        keyless = oarlock("chat", client.address)
    assert (chat.returncode, chat.stdout.split()) == (0, ["ab"] * 3)
    assert chat.stderr.count("[4 tokens") == 3 and "the context is 200" in chat.stderr
    first, second, cleared = (request.token_ids for request in replica.requests)
    assert first == cleared == second[: len(first)] != second
    assert keyless.returncode == 1 and "API key is missing" in keyless.stderr


def test_chat_shows_reasoning_apart_and_asks_for_each_calls_result(drive, tmp_path):
    tokenizer = syntaxes.tokenizer("hermes")
    replies = [("Look.", "", [("get_weather", {"city": "Oslo"})]), ("Wet.", "Take a coat.")]
    answers = (tokenizer.encode(syntaxes.reply("hermes", *reply)).ids for reply in replies)
    (tools := tmp_path / "tools.json").write_text(json.dumps([syntaxes.WEATHER]), encoding="utf-8-sig")
    with drive(lambda request: next(answers), files=syntaxes.files("hermes")) as (client, replica):
        command = [*COMMAND, "chat", client.address, "--tools", tools, "--reasoning-effort=high"]
        chat = subprocess.run(command, input="Rain?\nYes, all day.\n", text=True, capture_output=True)
    assert (chat.returncode, chat.stdout) == (0, '-> get_weather {"city": "Oslo"}\nTake a coat.\n')
    assert "Look." in chat.stderr and "Wet." in chat.stderr
    prompt = tokenizer.decode(replica.requests[1].token_ids)
    assert all(part in prompt for part in ("effort:high", "<think>Look.</think>", '"Oslo"', "tool:Yes, all day."))
