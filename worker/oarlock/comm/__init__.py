"""How processes talk: message channels, and collectives between ranks."""
