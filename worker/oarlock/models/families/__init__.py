"""What each family's config.json means, with the defaults that transformers gives absent keys."""
