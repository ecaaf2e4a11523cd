"""One line for each training framework. A framework is imported only by its own module."""
