//! Policies in a real cluster, as their owners and their neighbours meet them.

mod authorizer;
mod claims;
mod confinement;
mod decision_log;
mod decisions;
mod defects;
mod distribution;
mod enforcing;
mod guard;
mod images;
mod library;
mod lifecycle;
mod limits;
mod lookups;
mod modules;
mod mutation;
mod neighbours;
mod report;
mod status;
mod subresources;
mod successors;
mod support;
mod waivers;
mod watched_lookups;
