//! The cluster as the evaluator and the controllers see it.
