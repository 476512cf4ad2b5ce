"""A recommendation model, its data, its placed embedding tables, and the contest."""
