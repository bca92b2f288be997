"""Child processes that leave nothing behind, their output, and ports for them to listen on."""
