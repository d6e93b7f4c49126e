"""A model's files, config and tokenizer, with no weights loaded."""
