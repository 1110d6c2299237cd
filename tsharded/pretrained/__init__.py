"""Models as the Hugging Face libraries store them: loading, first values, and export."""
