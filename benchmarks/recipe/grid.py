"""`--train-for` beside its neighbours: python -m benchmarks.recipe.grid CORPUS --times 1m 3m 10m

The others get the same time, with a depth more or less, and with half or twice the rate.
"""

import argparse
import itertools
import statistics
from collections import defaultdict

from benchmarks.harness import alternating, machine, median_and_spread
from benchmarks.recipe.commands import Outcome, fit
from mindtrain.checkpoint.config import duration_seconds


def compare(corpus: str, time: str, whole_grid: bool, rounds: int) -> None:
    outcomes: dict[str, list[Outcome]] = defaultdict(list)
    grid: dict[str, dict] = {"chosen": {}}

    def run(name: str) -> None:
        outcomes[name].append(fit(corpus, {"train_for": time} | grid[name]))
        print(f"{time}, {name}: {outcomes[name][-1]}", flush=True)

    run("chosen")
    grid |= _neighbours(outcomes["chosen"][0].config, whole_grid)
    for name in itertools.islice(alternating(grid, rounds), 1, None):
        run(name)
    scores = {name: statistics.median(o.score for o in own) for name, own in outcomes.items()}
    # Only the runs of one round met the machine in the same state.
    gaps = [
        own[0].score / min(o.score for o in own) - 1 for own in zip(*outcomes.values(), strict=True)
    ]
    shares = [outcome.seconds / duration_seconds(time) for outcome in outcomes["chosen"]]
    print(
        f"{time}: it took {median_and_spread(shares, '.2f')} of the time, and is "
        f"{median_and_spread(gaps, '.2%')} above the best of {len(scores)}. "
        f"The medians are {', '.join(f'{score:.3f}' for score in scores.values())}.",
        flush=True,
    )


def _neighbours(chosen: dict, whole_grid: bool) -> dict[str, dict]:
    depth, rate = chosen["model"]["num_layers"], chosen["optim"]["lr"]
    found = {}
    for change, factor in itertools.product((0, -1, 1), (1, 0.5, 2)):
        changes = (change != 0) + (factor != 1)
        if depth + change > 0 and (changes == 1 or (changes and whole_grid)):
            found[f"depth {change:+}, rate × {factor}"] = {
                "depth": depth + change,
                "lr": rate * factor,
            }
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus")
    parser.add_argument("--times", nargs="+", default=["1m", "3m", "10m"])
    parser.add_argument("--whole-grid", action="store_true", help="also change both at once")
    parser.add_argument(
        "--rounds", type=int, default=1, help="more of them even out a busy machine"
    )
    options = parser.parse_args()
    print(machine())
    for time in options.times:
        compare(options.corpus, time, options.whole_grid, options.rounds)


if __name__ == "__main__":
    main()
