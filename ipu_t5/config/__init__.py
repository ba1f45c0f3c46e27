"""gin: what can be bound, where files are found, and the operative config that each run leaves."""
