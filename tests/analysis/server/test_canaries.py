import pytest

from stress.analysis.server.canaries import Answer, Judgement, Reference


@pytest.mark.parametrize(
    ("tokens", "logprobs", "judgement"),
    [
        ((1, 2, 3), (-0.1, -2.02, -3.0), Judgement.RIGHT),
        # A near tie has flipped, and what follows it is another text.
        ((1, 9, 8), (-0.1, -2.01, -0.2), Judgement.RIGHT),
        ((1, 2, 3), (-0.1, -2.2, -3.0), Judgement.OFF),
        ((1, 9, 8), (-0.1, -4.0, -3.0), Judgement.WRONG),
        # Two tokens cannot both have 90% of the probability.
        ((9, 2, 3), (-0.1, -2.0, -3.0), Judgement.WRONG),
        ((1, 2, 3), (-0.1, float("nan"), -3.0), Judgement.WRONG),
        ((), (), Judgement.WRONG),
        ((1, 2, 3), (-0.1,), Judgement.WRONG),
    ],
)
def test_an_answer_is_judged_against_the_noise(tokens, logprobs, judgement):
    answers = [Answer((1, 2, 3), (-0.1, second, -3.0)) for second in (-2.0, -2.01)]
    reference = Reference({(0, 0): answers})
    assert reference.judge((0, 0), Answer(tokens, logprobs)) is judgement


def test_a_server_that_gives_every_prompt_one_answer_cannot_be_checked():
    same = [Answer((0, 0), (-1.0, -1.0))] * 2
    assert not Reference({(0, 0): same, (0, 1): same}).can_tell
