//! Keeps a cluster's policies in force.
