"""Models as the Hugging Face libraries store them: loading them by rows, and export."""
