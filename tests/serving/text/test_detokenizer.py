import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from oarlock.serving.text.detokenizer import Detokenizer
from tests.serving.toy import PIECES, byte_ids, ids, read_encoder, write_toy

seeded = settings(derandomize=True, deadline=None, max_examples=300)
texts = st.text(st.sampled_from("ab  \né船🚣\ufffd") | st.characters(codec="utf-8"), max_size=30)


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    return read_encoder(write_toy(tmp_path_factory.mktemp("toy")))


@pytest.fixture(scope="module")
def smol(smol_folder):
    return read_encoder(smol_folder)


def pieces(encoder, prompt, output):
    detokenizer = Detokenizer(encoder.tokenizer, encoder.special_ids, prompt)
    return [*map(detokenizer.step, output), detokenizer.finish()]


@seeded
@given(prompt=texts, output=texts)
@example(prompt="🚣🚣🚣", output=" a")
@example(prompt="a\ufffd", output="b")
def test_pieces_add_up_to_what_follows_the_prompt(toy, smol, prompt, output):
    for encoder in (toy, smol):
        prompt_ids = encoder.encode_prompt("a" + prompt, 1000)
        output_ids = encoder.encode_prompt(output + ".", 1000)
        before, whole = encoder.tokenizer.decode(prompt_ids), encoder.tokenizer.decode(prompt_ids + output_ids)
        assert "".join(pieces(encoder, prompt_ids, output_ids)) == whole.removeprefix(before)


@seeded
@given(st.lists(st.integers(0, 400) | st.integers(0, 49151)))
def test_any_byte_level_tokens_decode_as_they_do_at_once(smol, output):
    assert "".join(pieces(smol, [1], output)).rstrip("\ufffd") == smol.tokenizer.decode(output).rstrip("\ufffd")


@seeded
@given(st.lists(st.integers(0, len(PIECES) - 1) | st.sampled_from([*byte_ids("é".encode()), *ids("▁Hello")])))
def test_invalid_bytes_lose_and_repeat_no_word(toy, output):
    assert "".join(pieces(toy, ids("a"), output)).count("Hello") == output.count(*ids("▁Hello"))


def test_an_invalid_byte_leaves_the_text_before_it_alone(toy):
    assert "".join(pieces(toy, ids("a"), byte_ids("é".encode() + b"\xff") + ids("▁world"))) == "é\ufffd world"


def test_endless_invalid_bytes_do_not_pile_up(toy):
    assert len("".join(pieces(toy, ids("a"), byte_ids(b"\xff" * 1000)))) > 900
