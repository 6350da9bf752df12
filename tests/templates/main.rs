//! Templates and the reconciler, on a real API server with the real controller.

mod cases;
mod configs;
mod crashes;
mod moving;
mod ownership;
mod pruning;
mod reports;
mod revisions;
mod site;
mod tenants;
mod upkeep;
