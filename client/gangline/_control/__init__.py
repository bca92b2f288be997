"""Everything that talks to the coordinator: settings, the connection, and membership."""
