//! Gatekeeper's formats to and from the model.
