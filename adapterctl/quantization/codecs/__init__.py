"""One file for each library's quantized formats, or for each family of them."""
