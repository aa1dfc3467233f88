"""A fleet, seen from outside: a live page, the same as a file, metrics and history. docs/dashboard.md shows them.

`view.py` reads the store into records, which the scripts in `static/` draw and `page.py` packs into one HTML file.
`server.py` serves that from a process of its own, which `hosting.py` starts. Nothing here writes to the store.
"""
