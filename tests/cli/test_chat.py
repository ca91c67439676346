import subprocess

from tests.cli.process import COMMAND, oarlock
from tests.serving.stand_in import emits
from tests.serving.toy import EOS, byte_ids, ids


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
