"""Inference, from a request's bytes to the response's, for every protocol. It knows no transport."""
