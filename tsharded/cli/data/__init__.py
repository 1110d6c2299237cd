"""From users' files to sequences of tokens."""
