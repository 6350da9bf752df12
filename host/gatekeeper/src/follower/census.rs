//! Counts the objects for the metrics.

use witgate_api::model::Language;
use witgate_evaluate::PolicySet;

use super::Follower;
use crate::{
    Mode,
    kinds::Role,
    metrics::{Census, status},
    text,
};

const ACTIONS: [&str; 5] = ["deny", "dryrun", "warn", "scoped", "unrecognized"];
const COUNTED: [(Role, &str); 4] = [
    (Role::Template, "gatekeeper_constraint_templates"),
    (Role::Mutator, "gatekeeper_mutators"),
    (Role::Expansion, "gatekeeper_expansion_templates"),
    (Role::Provider, "gatekeeper_providers"),
];

impl Follower<'_> {
    /// Every series is there even at zero, since alerts compare with it.
    pub(super) fn census(&self) -> Census {
        let mut census = Census::default();
        for is_sound in [true, false] {
            let of_role = |role| {
                self.entries
                    .values()
                    .filter(move |own| own.role == role && own.revisions.failure().is_none() == is_sound)
            };
            for (role, name) in COUNTED {
                census.add(name, &[status(is_sound)], of_role(role).count());
            }
            let mut constraints = |action, count| {
                census.add("gatekeeper_constraints", &[("enforcement_action", action), status(is_sound)], count);
            };
            ACTIONS.into_iter().for_each(|action| constraints(action, 0));
            for entry in of_role(Role::Constraint) {
                let given = Some(text(&entry.object, "/spec/enforcementAction")).filter(|name| !name.is_empty());
                constraints(ACTIONS.into_iter().find(|own| *own == given.unwrap_or("deny")).unwrap_or(ACTIONS[4]), 1);
            }
        }
        let templates = self.entries.values().filter_map(|entry| entry.template());
        let with_cel = templates.filter(|template| template.model.program.language == Language::Cel).count();
        let mutators =
            self.entries.values().filter(|own| own.role == Role::Mutator).filter_map(|own| own.serving.clone());
        let conflicting = PolicySet::new(mutators, Vec::new(), Default::default()).conflicts().len();
        let watched = self.synced.values().filter(|state| **state == Some(Ok(()))).count();
        census.add("gatekeeper_constraint_templates_with_cel", &[], with_cel);
        census.add("gatekeeper_mutator_conflicting_count", &[], conflicting);
        census.add("gatekeeper_watch_manager_intended_watch_gvk", &[], self.synced.len());
        census.add("gatekeeper_watch_manager_watched_gvk", &[], watched);
        for mode in [Mode::Observe, Mode::Enforce, Mode::Own] {
            census.add("witgate_gatekeeper_mode", &[("mode", mode.name())], usize::from(mode == self.mode));
        }
        census
    }
}
