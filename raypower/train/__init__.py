"""`attach()`, and what it runs in the driver and in each worker."""
