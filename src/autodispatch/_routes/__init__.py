"""How to compute it: five routes behind one protocol, on three back ends."""
