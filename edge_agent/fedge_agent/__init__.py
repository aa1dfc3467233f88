"""The board's side: reads local data and runs the plans it is sent. Needs no torch."""
