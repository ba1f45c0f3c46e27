"""Masking and filling gaps in a text."""

from hypothesis import given, strategies

from ipu_t5.attributes import words


@given(strategies.text(), strategies.sets(strategies.integers(0, 12)))
def test_gaps_filled_with_their_own_words_give_the_text_back(text, places):
    own = words.split_words(text)
    gaps = words.spans_from_indices(place for place in places if place < len(own))
    assert words.fill_gaps(own, gaps, ["".join(own[start:end]) for start, end in gaps]) == text.rstrip()


def test_a_line_break_before_a_gap_stays():
    assert words.fill_gaps(words.split_words("Hi.\n\nAwful soup."), ((2, 3),), [" Fine"]) == "Hi.\n\nFine soup."


def test_fills_take_the_case_of_their_gaps():
    own, gaps = words.split_words("Bad soup. Awful Maria, WORST <extra_id_1>"), ((0, 1), (3, 4), (4, 5), (6, 7))
    fills = words.match_case(own, gaps, [" good", " very nice", " staff", " best"])
    assert fills == [" Good", " Very nice", " staff", " BEST"] and own[-1] == " <extra_id_1>"
