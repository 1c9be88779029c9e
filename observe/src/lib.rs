//! Shows what a backend is doing.
