"""What runs inside each peer. These files import nothing of graphferry, since most run in other environments."""
