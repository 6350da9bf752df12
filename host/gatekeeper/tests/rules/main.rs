//! Gatekeeper's mutators and ExpansionTemplates, from their manifests through the evaluator.

mod defects;
mod fuzz;
mod mutators;
