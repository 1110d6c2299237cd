"""Turns the calls of modules and the events of autograd into calls of the runtime."""
