"""The command line: `tsharded train` and `tsharded plan`."""
