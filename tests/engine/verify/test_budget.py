from vlmfarm_engine.verify.budget import Budget


def test_checking_shrinks_as_the_model_grows():
    tiny, small, large = Budget(1e6, 1e8, 2), Budget(2.1e8, 1.9e11, 2), Budget(1.3e10, 6e11, 2)

    assert [budget.long_cases(1000) for budget in (tiny, small, large)] == [[0, 1], [0], [1]]
    assert [budget.frugal for budget in (tiny, small, large)] == [False, False, True]


def test_a_large_model_gets_the_usual_checks_on_a_large_machine():
    assert not Budget(1.3e10, 6e11, 8).frugal
