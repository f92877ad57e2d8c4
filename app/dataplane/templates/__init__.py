"""Templates: quick codecs for small bodies that differ from earlier ones only in their tensors' values and their id.

For a small model the codecs cost more than the run, and clients send few kinds of request. A template is the text
around the values. It is learnt from the codec, and kept only if both agree on other values. Any body that a template
does not accept goes to the codec, which also reports every error.
"""
