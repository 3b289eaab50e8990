"""Fine-tuning a Hugging Face model: what the four recipes that do so have in common."""
