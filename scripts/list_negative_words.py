"""Rebuild clip_voso/clip/words from WordNet 3.0 (on Debian: apt-get install wordnet-base).

python scripts/list_negative_words.py /usr/share/wordnet
"""

import gzip
import re
import sys
from pathlib import Path

ANIMAL_AND_FOOD_FILES = "05", "13"
WORDS = Path(__file__).parents[1] / "clip_voso" / "clip" / "words"


def main(wordnet: Path) -> None:
    for kind, name in {"nouns": "data.noun", "adjectives": "data.adj"}.items():
        lines = (wordnet / name).read_text().splitlines()
        synsets = [line.split() for line in lines if not line.startswith(" ")]
        lemmas = [synset[4] for synset in synsets if synset[1] not in ANIMAL_AND_FOOD_FILES]
        # "(a)", "(p)" and "(ip)" mark where an adjective may stand. The tokenizer ignores case.
        words = sorted({re.sub(r"\(\w+\)$", "", lemma).replace("_", " ").lower() for lemma in lemmas})
        (WORDS / f"{kind}.txt.gz").write_bytes(gzip.compress("\n".join(words).encode(), mtime=0))
        print(f"{len(words)} {kind}")
    notice = [re.sub(r"^\s+\d+ ?", "", line).rstrip() for line in lines if line.startswith(" ")]
    (WORDS / "LICENSE").write_text("\n".join(notice) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
