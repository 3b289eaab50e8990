"""Several processes compute what one would. These modules start, connect and stop them."""
