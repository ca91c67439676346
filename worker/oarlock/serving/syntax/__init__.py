"""How each family of models writes reasoning and tool calls: a parser and a grammar for each."""
