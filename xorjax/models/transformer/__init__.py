"""The Transformer: an encoder, a decoder or both."""
