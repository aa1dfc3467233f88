"""A log as lines of JSON. docs/dashboard.md gives the fields."""

import json
import logging
import os
from datetime import datetime, timezone

FORMAT_VARIABLE = "FEDGE_LOG_FORMAT"


class JsonFormatter(logging.Formatter):
    """A record's `fields`, which a logger takes in `extra`, stand beside its message."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, timezone.utc).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


def log_as(helper: str) -> None:
    """For a process that shares its parent's log."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter() if os.environ.get(FORMAT_VARIABLE) == "json" else None)
    logging.basicConfig(level=logging.INFO, format=f"{helper}: %(message)s", handlers=[handler])
