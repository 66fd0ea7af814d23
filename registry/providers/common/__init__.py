"""What the codecs share."""
