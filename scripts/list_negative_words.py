"""Rebuild clip_voso/features/clip/words from WordNet 3.0 (on Debian: apt-get install wordnet-base).

python scripts/list_negative_words.py /usr/share/wordnet
"""

import gzip
import re
import sys
from pathlib import Path

ANIMAL_AND_FOOD_FILES = "05", "13"
WORDS = Path(__file__).parents[1] / "clip_voso" / "features" / "clip" / "words"


def first_lemmas(lines: list[str], animals_and_food: bool) -> set[str]:
    synsets = [line.split() for line in lines if not line.startswith(" ")]
    lemmas = [synset[4] for synset in synsets if (synset[1] in ANIMAL_AND_FOOD_FILES) == animals_and_food]
    # "(a)", "(p)" and "(ip)" mark where an adjective may stand. The tokenizer ignores case.
    return {re.sub(r"\(\w+\)$", "", lemma).replace("_", " ").lower() for lemma in lemmas}


def main(wordnet: Path) -> None:
    lines, adjectives = ((wordnet / name).read_text().splitlines() for name in ("data.noun", "data.adj"))
    lists = {"nouns": first_lemmas(lines, False), "adjectives": first_lemmas(adjectives, False)}
    lists["animals-and-food"] = first_lemmas(lines, True) - lists["nouns"]
    for kind, words in lists.items():
        (WORDS / f"{kind}.txt.gz").write_bytes(gzip.compress("\n".join(sorted(words)).encode(), mtime=0))
        print(f"{len(words)} {kind}")
    notice = [re.sub(r"^\s+\d+ ?", "", line).rstrip() for line in lines if line.startswith(" ")]
    (WORDS / "LICENSE").write_text("\n".join(notice) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
