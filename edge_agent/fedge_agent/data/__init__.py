"""A device's files as samples. `files.py` is the way in; docs/data.md says what is read and what is refused."""
