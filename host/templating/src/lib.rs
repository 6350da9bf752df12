//! Keeps what a cluster's templates generate in place.
