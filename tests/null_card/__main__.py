"""Runs Python on a null card: python -m tests.null_card 3090 -m mindtrain fit ..."""

import argparse
import os
import sys

from tests.null_card.build import CARDS, environment

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--cards", type=int, default=1)
parser.add_argument("card", choices=CARDS)
parser.add_argument("python_arguments", nargs=argparse.REMAINDER)
given = parser.parse_args()
variables = os.environ | environment(given.card, given.cards)
os.execve(sys.executable, [sys.executable, *given.python_arguments], variables)
