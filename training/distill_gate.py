"""Distil a gate for a model: ``python training/distill_gate.py --model M --out DIR``.

It is ``sparse-attn distill``, and takes the same flags. See docs/distillation.md.
"""

import sys

from sparse_attn.cli import main

if __name__ == "__main__":
    sys.exit(main(["distill", *sys.argv[1:]]))
