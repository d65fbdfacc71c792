"""Building blocks of natively sparse models: keys that pool several tokens, and selection among those."""
