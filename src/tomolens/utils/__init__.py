"""General utilities that have no domain knowledge and import no other TomoLens package."""
