"""Types whose limits are checked as a message from the other side is decoded."""

from typing import Annotated

from msgspec import Meta

MAX_NUMBER, MAX_TEXT = 2**62, 1000

Digest = Annotated[bytes, Meta(min_length=32, max_length=32)]
Key = Digest
Number = Annotated[int, Meta(ge=0, le=MAX_NUMBER)]
Text = Annotated[str, Meta(max_length=MAX_TEXT)]
