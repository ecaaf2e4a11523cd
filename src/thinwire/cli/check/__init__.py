"""`thinwire check`: why these machines do not train together yet, or how well they will."""
