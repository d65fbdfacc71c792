"""Distil indexers for a dense MLA model: ``python training/distill_indexer.py --model M --out DIR``.

It is ``sparse-attn convert``, and takes the same flags. See docs/conversion.md.
"""

import sys

from sparse_attn.cli import main

if __name__ == "__main__":
    sys.exit(main(["convert", *sys.argv[1:]]))
