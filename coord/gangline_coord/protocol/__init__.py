"""What members and the coordinator say to each other."""
