"""Runs the real runtime on the meta device, and keeps a timeline of its memory and work."""
