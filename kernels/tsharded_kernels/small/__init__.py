"""AdamW on bf16 weights with a correction, on moments of one byte, or on both."""
