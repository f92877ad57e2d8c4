"""Makes a converted model compute with fewer digits, and measures what that costs."""
