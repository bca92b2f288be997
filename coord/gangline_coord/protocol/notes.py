"""Notes: short texts that a driver and its tasks pass to each other through the coordinator.

On some platforms the coordinator is the only address that both can reach. `POST /v1/notes?topic=T`
appends the JSON string in its body to a topic. `GET /v1/notes?topic=T&after=N` answers with the
topic's notes that came after position N. The coordinator never looks inside a note.
"""

from msgspec import Struct

NOTES_PATH = "/v1/notes"


class Notes(Struct):
    texts: list[str]  # oldest first
    position: int  # to give as `after` next time
    coordinator: str  # its random id. A position means nothing to another coordinator
