"""Input correction: image statistics, restoration filters, and the test that selects them."""
