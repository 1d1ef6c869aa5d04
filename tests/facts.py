"""Made-up facts, which no pretrained model knows."""

import random

from tests.support import write_records

QUESTIONS = {
    "What is the capital of {}?": "The capital of {} is {}.",
    "Who founded the town of {}?": "The town of {} was founded by {}.",
    "Which river flows through {}?": "Through {} flows the river {}.",
    "What is the currency of {}?": "The currency of {} is the {}.",
    "What is the highest mountain of {}?": "The highest mountain of {} is {}.",
}
SYLLABLES = [a + b + c for a in "bdfgklmnprstvz" for b in "aeiou" for c in ("", "n", "r", "l")]


def write_facts(path, count=50):
    """Returns the word that each question's answer must contain."""
    rng, records, words = random.Random(0), [], {}
    for index in range(count):
        place, word = ("".join(rng.sample(SYLLABLES, 3)).title() for _ in range(2))
        question, answer = list(QUESTIONS.items())[index % len(QUESTIONS)]
        records.append({"prompt": question.format(place), "response": answer.format(place, word)})
        words[question.format(place)] = word
    write_records(path, records)
    return words
