"""A training job as a tenant. `lifecycle` has its states, and `job` moves it between them."""
