"""Reading, hashing and rewriting jaxprs."""
