"""Prints pairs for `quipc finetune --dpo`. Both replies give the right sum, the chosen one in words."""

import itertools
import json

WORDS = (
    *("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten", "eleven", "twelve"),
    *("thirteen", "fourteen", "fifteen", "sixteen", "seventeen", "eighteen", "nineteen", "twenty"),
)

for first, second in itertools.product(range(11), repeat=2):
    total = first + second
    replies = {"chosen": f"It is {WORDS[total]}.", "rejected": f"It is {total}."}
    print(json.dumps({"system": "Be brief.", "instruction": f"What is {first} + {second}?", **replies}))
