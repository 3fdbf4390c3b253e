"""Images: decoding, augmenting and reading sets of them."""
