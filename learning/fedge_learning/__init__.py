"""Models, tasks and methods, written as pure PyTorch functions."""
