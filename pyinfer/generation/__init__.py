"""Generating text. Every front end hands jobs to a `Batch`, which drives the engine's decode loop."""
