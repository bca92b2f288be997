"""Child processes that leave nothing behind, their output, and free ports for them."""
