//! Runs witgate in a cluster.
