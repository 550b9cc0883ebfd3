"""Learn a prompt: accelerate launch train_prompt.py --train SOURCE --out RUN"""

import sys

from clip_voso.cli.main import main

if __name__ == "__main__":
    main(["train", *sys.argv[1:]])
