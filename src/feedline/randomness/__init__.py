"""Finding, seeding and saving random generators."""
