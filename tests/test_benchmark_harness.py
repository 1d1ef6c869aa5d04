from benchmarks.harness import alternating, ratio_and_spread


def test_every_second_round_runs_in_reverse():
    assert "".join(alternating("abc", 3)) == "abccbaabc"


def test_ratios_are_taken_within_each_round():
    # The rounds give 3, 0.5 and 2. The ratio of the medians would be 1.5.
    assert ratio_and_spread([30, 10, 80], [10, 20, 40]) == "2.00 (0.50 to 3.00)"
