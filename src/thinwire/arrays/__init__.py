"""Array routines: reductions, hashing and sparse coordinates."""
