"""Access to stores, with one retry policy and one count of requests for all of them."""
