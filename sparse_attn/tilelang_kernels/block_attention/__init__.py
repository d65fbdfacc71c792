"""GQA over selected blocks of keys, forward and backward."""
