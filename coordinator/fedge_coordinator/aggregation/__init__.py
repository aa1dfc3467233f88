"""From devices' uploads to a phase's sums. `ledger.py` weighs each answer, and calls on the rest."""
