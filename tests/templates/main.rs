//! Templates and the reconciler, on a real API server with the real controller.

mod adopted;
mod cases;
mod configs;
mod crashes;
mod evidence;
mod fields;
mod lookups;
mod moving;
mod once;
mod ownership;
mod ownership_changes;
mod pruning;
mod reports;
mod required;
mod restoring;
mod revisions;
mod site;
mod sizes;
mod subject_events;
mod tenants;
mod upkeep;
