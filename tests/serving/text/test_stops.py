from hypothesis import given, settings
from hypothesis import strategies as st

from oarlock.serving.text.stops import StopFilter


@settings(derandomize=True, deadline=None, max_examples=500)
@given(st.lists(st.text("ab🚣", max_size=4)), st.lists(st.text("ab🚣", min_size=1, max_size=4), max_size=3))
def test_text_passes_as_early_as_it_can_and_ends_before_the_first_stop(pieces, stops):
    stop_filter, seen, sent = StopFilter(stops), "", ""
    for piece in pieces:
        sent += stop_filter.feed(piece)
        for character in piece:
            seen += character
            if ended := [stop for stop in stops if seen.endswith(stop)]:
                assert stop_filter.stopped
                assert sent == seen.removesuffix(max(ended, key=len))
                return
        undecided = max((n for stop in stops for n in range(len(stop)) if seen.endswith(stop[:n])), default=0)
        assert not stop_filter.stopped
        assert (sent + stop_filter.held, len(stop_filter.held)) == (seen, undecided)
