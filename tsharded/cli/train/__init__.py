"""`tsharded train`."""
