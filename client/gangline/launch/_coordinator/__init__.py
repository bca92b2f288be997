"""The launcher's side of the coordinator: starting one, and reading its status."""
