"""A standing job: a series of cycles, each an ordinary run that starts from the last good one."""
