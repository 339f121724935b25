"""How a kernel is laid out and what it will cost, known with nothing compiled."""
