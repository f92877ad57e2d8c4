"""The inputs that a conversion is tested on."""
