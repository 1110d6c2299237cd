"""The FSDP core: all-gathers weights, frees them, and reduce-scatters gradients."""
