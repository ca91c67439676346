"""How weights are held in memory, whichever tool wrote them."""
