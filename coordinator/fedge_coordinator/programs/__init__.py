"""From a job to its first model and the programs that devices run: `preparation.py` at first, `variants.py` later."""
