"""Which phase comes next, which devices are asked for how much, and when the phase is over."""
