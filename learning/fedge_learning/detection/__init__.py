"""The arithmetic of detection, in fixed shapes, so that it compiles. `tasks/detection.py` puts it together."""
